"""Where the GPU kernel's threads meet, read from its lowering. The interpreter only models it."""

import functools
import re
from typing import NamedTuple

import jax
import pytest
from gpu_probe import REGIMES
from jax.interpreters import mlir
from jaxlib.mlir import ir
from tpu_lowering import nested_operations

from jaxloss_kernels.gpu import GpuBackend


class Assembly(NamedTuple):
    code: str
    convergent: bool
    unconditional: bool  # in no branch or loop of the kernel


def inline_assembly(probe):
    """In order, from the module that is handed to Mosaic's compiler."""
    traced = jax.jit(functools.partial(probe.run, GpuBackend())).trace(probe.operand_types())
    program = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    (config,) = (
        operation.attributes["mhlo.backend_config"]
        for operation in nested_operations(program.operation)
        if "mhlo.backend_config" in operation.attributes
    )
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(config["module"].value_bytes)
        return [
            Assembly(
                operation.attributes["asm_string"].value,
                "convergent" in operation.attributes,
                operation.parent.name.endswith("gpu.launch"),
            )
            for operation in nested_operations(module.operation)
            if "asm_string" in operation.attributes
        ]


@pytest.mark.parametrize(
    ("regime", "barrier"),
    [("a block per row", "bar.sync 0;"), ("a cluster", "barrier.cluster.arrive.aligned;")],
)
def test_barriers_and_shuffles_are_convergent(regime, barrier):
    assembly = inline_assembly(REGIMES[regime])
    for instruction in (barrier, "shfl.sync.bfly"):
        assert {each.convergent for each in assembly if instruction in each.code} == {True}
    # It would only keep LLVM from optimizing these.
    assert not any(each.convergent for each in assembly if re.search(r"ld\.|ex2\.", each.code))


def awaits_its_cluster_before_posting(probe):
    """Writing to the shared memory of a block that has not started is undefined."""
    assembly = inline_assembly(probe)
    first_post = next(i for i, each in enumerate(assembly) if "st.shared::cluster" in each.code)
    before = " ".join(each.code for each in assembly[:first_post] if each.unconditional)
    return re.findall(r"barrier\.cluster\.(arrive|wait)", before) == ["arrive", "wait"]


@pytest.mark.parametrize("regime", ["a cluster", "the largest cluster", "read twice", "wide fold"])
def test_a_block_posts_to_others_only_once_they_have_started(regime):
    """The barrier is Mosaic's, which does not promise it."""
    assert awaits_its_cluster_before_posting(REGIMES[regime])


def test_a_missing_start_up_barrier_would_be_seen(monkeypatch):
    monkeypatch.setattr("jax.experimental.mosaic.gpu.core._cluster_wait_aligned", lambda: None)
    # No other test has this shape, so no cache holds a sound kernel for it.
    assert not awaits_its_cluster_before_posting(REGIMES["a cluster"]._replace(classes=50259))
