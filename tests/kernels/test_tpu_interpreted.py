"""The TPU kernel, in the interpreter, against plain jnp in each of its regimes."""

import jax
import numpy as np
import pytest
from gpu_probe import Probe, assert_same, plainly
from helpers import assert_close, normal
from jax.experimental import pallas as pl

import jaxloss
from jaxloss_kernels.tpu import TpuBackend, kernel, launch, plan


@pytest.fixture
def plans(monkeypatch):
    """Shrinks the chip, so that small arrays reach every regime, and records what is planned."""
    monkeypatch.setattr(plan, "TILE_ELEMENTS", 2**12)
    monkeypatch.setattr(plan, "STEP_BYTES", 2**16)
    monkeypatch.setattr(launch, "vmem_budget", lambda _: 2**20)
    chosen = []

    def choose(*arguments, **options):
        chosen.append(plan.plan_blocks(*arguments, **options))
        return chosen[-1]

    monkeypatch.setattr(launch, "plan_blocks", choose)
    return chosen


def compare(probe):
    operands = probe.operands()
    # Eagerly, because an error in a compiled callback would resurface in later tests.
    assert_same(probe.run(TpuBackend(interpret=True), operands), plainly(probe)(operands))


# A call, and along which axes its last kernel has several blocks and several tiles in a block.
REGIMES = {
    "one element": (Probe(1, 1, "float32", mask="full"), "", ""),
    "narrow rows": (Probe(53, 7, "float16", mask="column", method="fold"), "rows", ""),
    "strips": (Probe(45, 131, method="write"), "rows", "rows"),
    "held, in place": (Probe(16, 1024, extra="float32", mask="row"), "", "classes"),
    "held, ragged": (Probe(37, 1001, mask="full", result="float32"), "rows", "classes"),
    "read twice": (Probe(3, 10001, mask="column"), "classes", "classes"),
    "a fold on two cores": (Probe(19, 3001, method="fold"), "rows classes", "classes"),
}


@pytest.mark.parametrize("regime", REGIMES)
def test_matches_plain_jnp(regime, plans, capfd):
    probe, blocked, tiled = REGIMES[regime]
    compare(probe)
    # JAX 0.11.2 only prints a race.
    assert "RACE DETECTED" not in capfd.readouterr().out
    grid, block, tile = plans[-1]
    for axis, name in enumerate(["rows", "classes"]):
        assert (grid[axis] > 1, block[axis] > tile[axis]) == (name in blocked, name in tiled)


def test_matches_plain_jnp_with_the_real_budget():
    compare(Probe(3, 50257, mask="row"))


def test_nan_and_absent_tiles_stay_in_their_rows(plans):
    probe = Probe(3, 3001, "float32", method="fold")
    operands = probe.operands()
    operands.wide["logits"][0, :2500] = -np.inf
    operands.wide["logits"][1, -1] = np.nan
    # Not the shift: whether XLA's maximum keeps a NaN varies with the version and the shape.
    totals = probe.run(TpuBackend(interpret=True), operands).sums["total"]
    np.testing.assert_array_equal(np.isnan(totals), [False, True, False])
    assert_close(totals, plainly(probe)(operands).sums["total"])


def test_under_vmap_on_only_some_devices_of_a_shard_map():
    def local(x):
        softmax = jax.vmap(lambda x: jaxloss.softmax(x, implementation="tpu_interpret"))
        return jax.lax.cond(jax.lax.axis_index("rows") < 6, softmax, jax.nn.softmax, x)

    x, mesh = normal(0, (16, 3, 4099)), jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
    sharded = jax.shard_map(local, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    assert_close(jax.jit(sharded)(x), jax.nn.softmax(x))


def test_unmasked_padding_is_caught(monkeypatch, plans):
    monkeypatch.setattr(kernel.BlockKernel, "_without_padding", lambda self, tile, x, _: x)
    with pytest.raises(AssertionError):
        compare(Probe(3, 1001, method="fold"))


def test_a_read_out_of_bounds_is_caught(monkeypatch, plans):
    monkeypatch.setattr(pl, "multiple_of", lambda start, size: start + size)
    with pytest.raises(Exception, match="Out-of-bounds"):
        compare(Probe(3, 1024, method="fold"))


def test_a_race_between_cores_is_caught(monkeypatch, plans, capfd):
    def first_block(plan, array):
        return pl.BlockSpec(plan.block, lambda *_: (0, 0))

    monkeypatch.setattr(launch, "_wide_spec", first_block)
    probe = Probe(32, 1024, method="write")
    # JAX 0.11.2 prints the race, and later versions raise it.
    report = ""
    try:
        jax.block_until_ready(probe.run(TpuBackend(interpret=True), probe.operands()))
    except Exception as error:
        report = str(error)
    assert "RACE DETECTED" in report + capfd.readouterr().out
