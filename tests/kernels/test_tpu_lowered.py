"""The TPU kernel lowers at real sizes, within its VMEM budget. Nothing here is compiled or run."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from programs import shaped
from tpu_lowering import CHIPS, MIB, assert_fits, lowered_kernels

import jaxloss
from jaxloss_kernels.tpu import launch, plan, refusal

BF16, F32 = jnp.bfloat16, jnp.float32
ROWS = 8191
NUMBERS = {"softcap": 30.0, "temperature": 0.7}
LOSS_NUMBERS = NUMBERS | {"label_smoothing": 0.1, "z_loss": 1e-4}
softmax = partial(jaxloss.softmax, implementation="pallas")


def logits(classes, dtype=BF16, rows=ROWS):
    return shaped((rows, classes), dtype)


def mask(*shape):
    return {"where": shaped(shape, bool)}


def weighted(classes):
    weights = {"weights": shaped((ROWS,)), "class_weights": shaped((classes,))}
    return weights | {"num_classes": shaped((), jnp.int32)}


def head(classes, dtype=BF16, features=4096):
    return [shaped((ROWS, features), dtype), shaped((features, classes), dtype)]


LABELS = shaped((ROWS,), jnp.int32)

# A public function, its positional arguments, and its options.
CALLS = {
    "softmax": ("softmax", [logits(262144)], {}),
    "narrow softmax": ("softmax", [logits(7, F32)], mask(ROWS, 7)),
    "log_softmax": ("log_softmax", [logits(50257)], mask(1, 50257)),
    "2**32 logits": (
        "cross_entropy",
        [logits(131072, rows=32768), shaped((32768,), jnp.int32)],
        {},
    ),
    "every option": (
        "cross_entropy",
        [logits(50257), LABELS],
        LOSS_NUMBERS | weighted(50257) | mask(ROWS, 50257) | {"return_stats": True},
    ),
    "dense targets": (
        "cross_entropy",
        [logits(1000, F32), logits(1000, jnp.float16)],
        LOSS_NUMBERS | mask(ROWS, 1) | {"return_stats": True, "reduction": "none"},
    ),
    "head": (
        "linear_cross_entropy",
        [*head(128256), LABELS],
        LOSS_NUMBERS | weighted(128256) | {"bias": shaped((128256,)), "strategy": "speed"},
    ),
    "float16 head": (
        "linear_cross_entropy",
        [*head(50257, jnp.float16), LABELS],
        {"strategy": "memory"},
    ),
    "entropy": ("linear_log_probs", [*head(262144), LABELS], NUMBERS | {"return_entropy": True}),
    "distillation": ("distillation_loss", [logits(262144), logits(262144, F32)], {}),
    "distillation through heads": (
        "linear_distillation_loss",
        [*head(128256), *head(128256, features=8192)],
        NUMBERS | {"beta": 0.5, "teacher_softcap": 50.0},
    ),
}


def value_and_gradient_kernels(call):
    name, positional, options = CALLS[call]
    arrays = {key: x for key, x in options.items() if isinstance(x, jax.ShapeDtypeStruct)}
    function = partial(getattr(jaxloss, name), implementation="pallas")

    def run(positional, arrays):
        value, pull = jax.vjp(
            lambda first: function(first, *positional[1:], **options | arrays), positional[0]
        )
        return value, pull(value)

    return lowered_kernels(run, positional, arrays)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("call", CALLS)
def test_value_and_gradient_lower_within_the_budget(call, chip):
    with CHIPS[chip].targeted():
        kernels = value_and_gradient_kernels(call)
    assert_fits(kernels, CHIPS[chip])
    assert max(kernel.value_bytes for kernel in kernels) <= plan.LIVE_TILES * plan.TILE_ELEMENTS * 4


def test_with_no_chip_named_the_kernel_fits_them_all_even_in_64_bit_mode(x64):
    kernels = value_and_gradient_kernels("every option")
    for chip in CHIPS.values():
        assert_fits(kernels, chip)


@pytest.mark.parametrize(
    ("chip", "classes", "reads"),
    [("v5p", 262144, 1), ("v5p", 524288, 2), ("v5e", 524288, 1), ("v6e", 2**20, 2)],
)
def test_a_row_is_read_once_where_it_fits(chip, classes, reads):
    with CHIPS[chip].targeted():
        kernels = lowered_kernels(softmax, logits(classes))
    assert len(kernels) == reads
    assert_fits(kernels, CHIPS[chip])


@pytest.mark.parametrize("donated", [(), (0,)])
def test_in_place_only_when_donated(donated):
    (kernel,) = lowered_kernels(softmax, logits(50257), donate_argnums=donated)
    assert kernel.in_place == bool(donated)


def test_lowers_under_vmap_inside_shard_map():
    chip = CHIPS["v5e"]

    def gradient(x, labels):
        return jax.grad(jaxloss.cross_entropy)(x, labels, implementation="pallas")

    split = jax.NamedSharding(chip.mesh(rows=4), jax.P("rows"))
    arguments = [shaped((8, 512, 1000)), shaped((8, 512), jnp.int32)]
    sharded = jax.shard_map(jax.vmap(gradient), in_specs=split.spec, out_specs=split.spec)
    with chip.targeted(rows=4):
        kernels = lowered_kernels(sharded, *(x.update(sharding=split) for x in arguments))
    assert_fits(kernels, chip)


@pytest.mark.parametrize("capacity", [16 * MIB, 64 * MIB, 128 * MIB])
def test_every_plan_covers_its_array_and_fits(capacity):
    budget = plan.vmem_budget(capacity)
    lengths = [1, 7, 33, 1000, 50257, *(2**p + odd for p in range(7, 30, 2) for odd in (0, 1))]
    operands = [(2,), (4, 4), (2, 1, 2), (4, 4, 4, 1)]
    for rows, classes, sizes, whole in itertools.product(lengths, lengths, operands, (False, True)):
        grid, block, tile = plan.plan_blocks(plan.BlockWork(rows, classes, sizes, 3), budget, whole)
        for axis, (length, unit) in enumerate([(rows, 32 // min(sizes)), (classes, 128)]):
            assert (grid[axis] - 1) * block[axis] < length <= grid[axis] * block[axis] < 2**31
            assert block[axis] % tile[axis] == 0
            assert tile[axis] == length or tile[axis] % unit == 0
        assert tile[0] * max(tile[1], 128) <= plan.TILE_ELEMENTS
        blocks = block[0] * (max(block[1], 128) * sum(sizes) + 3 * 128 * 4)
        assert 2 * blocks + plan.LIVE_TILES * plan.TILE_ELEMENTS * 4 <= budget


@pytest.mark.parametrize(
    ("block", "error", "message"),
    [((256, 65536), AssertionError, "too much VMEM"), ((16, 1000), ValueError, "divisible by")],
)
def test_a_bad_plan_is_caught(monkeypatch, block, error, message):
    bad = plan.BlockPlan((1, 1), block, block)
    monkeypatch.setattr(launch, "plan_blocks", lambda *_, **__: bad)
    with CHIPS["v6e"].targeted(), pytest.raises(error, match=message):
        # No other test has this shape, so no cache holds a sound kernel for it.
        assert_fits(lowered_kernels(softmax, logits(65536, rows=256 + block[0])), CHIPS["v6e"])


def test_float16_logits_are_refused_for_a_tpu():
    with CHIPS["v6e"].targeted():
        assert "cannot load float16" in refusal(logits(1000, jnp.float16))


def test_other_refusals():
    (symbolic,) = jax.export.symbolic_shape("rows")
    assert "float64" in refusal(logits(10, jnp.float64))
    assert "fixed shape" in refusal(logits(10, rows=symbolic))
    assert "at most" in refusal(logits(2**30 + 1))
    assert refusal(logits(2**30, rows=2**30)) is None
