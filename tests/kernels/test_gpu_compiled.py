"""The GPU kernel at real sizes, without a GPU: lowered, and compiled through ptxas."""

import functools
from unittest import mock

import cuda_compile
import jax
import jax.numpy as jnp
import pytest
from cuda_compile import as_if_on, compile_for_gpu, in_subprocess, needs_compiler, spilled_bytes
from gpu_probe import REGIMES, Probe

from jaxloss_kernels.gpu import GpuBackend, refusal
from jaxloss_kernels.gpu.plan import ThreadPlan


def at_real_size(probe):
    """More than 2**31 elements, unless the rows are very narrow."""
    return probe._replace(rows=min(2**31 // probe.classes + 1, 2**26 + 1))


def on_hardware(probe):
    return functools.partial(probe.run, GpuBackend())


def lower(probe):
    traced = jax.jit(on_hardware(probe)).trace(probe.operand_types())
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("regime", REGIMES)
def test_lowers_to_one_kernel(regime):
    assert lower(at_real_size(REGIMES[regime])).count("custom_call @mosaic_gpu") == 1


def test_lowering_rejects_too_much_shared_memory():
    greedy = ThreadPlan(lanes=256, length=8, runs=4, steps=16, block=256, alignment=8, shelved=True)
    with (
        mock.patch("jaxloss_kernels.gpu.launch.plan_threads", return_value=greedy),
        pytest.raises(ValueError, match="shared memory"),
    ):
        lower(Probe(8, 131072))


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [((4, 8), "float64", "float64"), ((2**16, 2**15, 2), "float32", "rows")],
)
def test_refusals(shape, dtype, reason):
    assert reason in refusal(jax.ShapeDtypeStruct(shape, dtype))
    assert refusal(jax.ShapeDtypeStruct((4, 8), jnp.float16)) is None


def compile_regimes(card_name, regimes):
    """Each regime's temporary bytes."""
    card = getattr(cuda_compile, card_name)
    with as_if_on(card):
        probes = [at_real_size(REGIMES[regime]) for regime in regimes]
        programs = [compile_for_gpu(on_hardware(p), p.operand_types(), card=card) for p in probes]
    return [program.memory_analysis().temp_size_in_bytes for program in programs]


@pytest.mark.cuda_compiler
@needs_compiler
@pytest.mark.parametrize(
    ("card", "target"), [("H100", "sm_90a"), ("A100", "sm_80"), ("B200", "sm_100a")]
)
def test_every_regime_compiles_without_spills_or_temporaries(card, target):
    temporaries, log = in_subprocess(compile_regimes, card, list(REGIMES))
    assert log.count(f"for '{target}'") == len(REGIMES)
    assert spilled_bytes(log) == [0] * len(REGIMES)
    assert max(temporaries) < 2**20


def compile_a_row_too_wide_for_registers():
    greedy = ThreadPlan(lanes=1024, length=4, runs=20, block=1024, alignment=4)
    probe = Probe(8, 1024 * 4 * 20, "float32")
    with mock.patch("jaxloss_kernels.gpu.launch.plan_threads", return_value=greedy):
        compile_for_gpu(on_hardware(probe), probe.operand_types())


@pytest.mark.cuda_compiler
@needs_compiler
def test_spills_would_be_seen():
    assert any(spilled_bytes(in_subprocess(compile_a_row_too_wide_for_registers).log))
