"""The GPU kernel, in the interpreter, against plain jnp in each of its regimes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_probe import REGIMES, PlainBackend, Probe, assert_same, plainly

from jaxloss_kernels.gpu import GpuBackend, is_faster, kernel
from jaxloss_kernels.gpu.plan import ThreadWork, plan_threads


def interpret(probe, operands):
    results = jax.jit(lambda operands: probe.run(GpuBackend(interpret=True), operands))(operands)
    jax.effects_barrier()
    return jax.block_until_ready(results)


@pytest.mark.parametrize("regime", REGIMES)
def test_matches_plain_jnp(regime, capfd, monkeypatch):
    if regime != "few wide rows":
        # These few rows stand for many.
        monkeypatch.setattr("jaxloss_kernels.gpu.plan._BUSY_BLOCKS", 1)
    probe = REGIMES[regime]
    operands = probe.operands()
    assert_same(interpret(probe, operands), plainly(probe)(operands))
    # JAX 0.11.2 only prints a race.
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("kind", "shape", "expected"),
    [
        ("softmax", (4096, 131072), True),
        ("cross_entropy", (16384, 50257), True),
        ("softmax", (65536, 16384), False),
        ("distillation", (16384, 50257), False),
        ("softmax", (32, 131072), False),
        ("cross_entropy", (2**26, 7), False),
    ],
)
def test_auto_takes_only_the_timed_shapes(kind, shape, expected):
    assert is_faster(kind, jax.ShapeDtypeStruct(shape, "bfloat16")) == expected


def test_nan_stays_in_its_row_on_an_odd_width():
    probe = Probe(3, 1001)
    operands = probe.operands()
    operands.wide["logits"][1, [0, -1]] = np.nan
    _, result = interpret(probe, operands)
    np.testing.assert_array_equal(jnp.isnan(result).mean(1), [0, 1, 0])


@pytest.mark.parametrize("mapped", ["everything", "logits", "gain", "mask"])
def test_vmap(mapped):
    probe = Probe(3, 139, mask="row")
    batch = jax.tree.map(lambda *xs: np.stack(xs), probe.operands(0), probe.operands(5))
    axes = jax.tree.map_with_path(
        lambda path, _: 0 if mapped in f"everything {jax.tree_util.keystr(path)}" else None,
        batch,
    )
    operands = jax.tree.map(lambda x, axis: x[0] if axis is None else x, batch, axes)
    actual, expected = (
        jax.jit(jax.vmap(lambda operands, b=backend: probe.run(b, operands), [axes]))(operands)
        for backend in (GpuBackend(interpret=True), PlainBackend())
    )
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda span: span._replace(active=[True] * len(span.active)), "out of bounds"),
        (lambda span: span._replace(starts=[start | 1 for start in span.starts]), "misaligned"),
        (lambda span: span._replace(starts=[start & ~8 for start in span.starts]), "a race"),
    ],
)
def test_a_damaged_kernel_is_caught(monkeypatch, damage, message):
    whole = kernel.RowKernel._middle
    monkeypatch.setattr(kernel.RowKernel, "_middle", lambda *args: damage(whole(*args)))
    probe = Probe(2, 1000)
    # Eagerly, because an error in a compiled callback would resurface in later tests.
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(probe.run(GpuBackend(interpret=True), probe.operands()))


def test_a_skipped_column_is_caught(monkeypatch):
    whole = kernel.RowKernel._ends
    monkeypatch.setattr(
        kernel.RowKernel, "_ends", lambda self: whole(self)._replace(active=[False])
    )
    probe = Probe(2, 1001, method="fold")
    with pytest.raises(AssertionError):
        assert_same(interpret(probe, probe.operands()), plainly(probe)(probe.operands()))


@pytest.mark.parametrize("has_clusters", [False, True])
def test_every_plan_covers_its_row_and_fits_the_hardware(has_clusters):
    widths = [*range(1, 300), *(2**power + odd for power in range(9, 23) for odd in (-1, 0, 1, 8))]
    operands = [(2,), (4,), (2, 1), (2, 4, 1), (4, 4, 4, 1)]
    passes = [(0, True), (2, True), (4, True), (2, False)]
    for rows, classes, sizes, (write_size, folds), operations in itertools.product(
        (1, 4096), widths, operands, passes, (5, 40, 100)
    ):
        plan = plan_threads(
            ThreadWork(rows, classes, sizes, write_size, folds, operations, has_clusters)
        )
        reach = plan.lanes * plan.steps * plan.runs * plan.length
        worst_skew = max(row * classes % plan.alignment for row in range(plan.alignment))
        assert reach >= (classes + worst_skew) // plan.length * plan.length
        assert plan.team % plan.lanes == 0
        assert not folds or plan.blocks <= (8 if has_clusters else 1)
        # The least shared memory that a block gets on any supported card, less the board's.
        assert not plan.shelved or reach // plan.blocks * sum(sizes) <= 95 * 1024
        if classes >= 128:
            assert plan.length * max(*sizes, write_size) == 16
