"""Types of results, and accuracy where a plain formula loses it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Route
from helpers import (
    assert_close,
    check,
    dense_targets,
    expect,
    head_inputs,
    logits_inputs,
    normal,
    traced_options,
)

import jaxloss

WIDE = 2305
# Both ends of the row, and both sides of the likely tile edges.
COLUMNS = np.array([0, 511, 512, 1023, 1024, 2047, 2048, WIDE - 1])
ROWS = np.arange(COLUMNS.size)


def confident_logits(dtype):
    logits = normal(0, (ROWS.size, WIDE))
    logits[ROWS, COLUMNS] = np.linspace(14, 40, ROWS.size)
    return logits.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_small_losses_and_their_gradients_in_wide_rows(route, dtype):
    logits = confident_logits(dtype)
    loss, gradients = route.run(logits, COLUMNS, reduction="none")
    expected, pull = expect("cross_entropy", logits=logits, labels=COLUMNS, reduction="none")
    chex.assert_type(loss, np.float32)
    assert_close(loss, expected, scale=0)
    gradient = gradients["head" if route.strategy else "logits"]
    working = dtype if route.strategy else None
    assert_close(gradient, pull(1.0)["logits"], working=working, scale=0)


def test_a_small_mean_loss_and_its_gradient(route):
    logits = confident_logits(np.float32)
    logits[ROWS, COLUMNS] = 35
    route.check(logits, COLUMNS)


def test_small_losses_of_one_hot_targets(implementation):
    arguments = {
        "logits": confident_logits(np.float32),
        "labels": np.float32(COLUMNS[:, None] == np.arange(WIDE)),
        "reduction": "none",
    }
    loss, gradients = Route(implementation).run(**arguments)
    expected, pull = expect("cross_entropy", **arguments)
    assert_close(loss, expected, scale=0)
    assert_close(gradients["logits"], pull(1.0)["logits"], scale=0)


def test_a_large_offset_costs_no_accuracy(route):
    offsets = np.float32([1e4, -1e4, 1e6, -1e6, 1e8, -1e8, 1e30, -1e30])[:, None]
    logits = normal(0, (ROWS.size, WIDE), scale=2.0) + offsets
    options = {"label_smoothing": 0.1, "reduction": "none"}
    loss, gradients = route.run(logits, COLUMNS, **options)
    expected, pull = expect("cross_entropy", logits=logits, labels=COLUMNS, **options)
    assert_close(loss, expected)
    assert_close(gradients["head" if route.strategy else "logits"], pull(1.0)["logits"])


def test_a_label_far_behind_a_later_or_earlier_peak(route):
    logits = normal(0, (ROWS.size, WIDE))
    logits[ROWS, COLUMNS[::-1]] = [90, 200, 1e4, 80, 1e3, 100, 300, 88]
    route.check(logits, COLUMNS)


def test_float16_near_its_largest_value(route):
    logits = np.float16([[60_000, -60_000, 59_968], [-60_000, -60_000, -60_000]])
    loss, gradients = route.run(logits, [1, 0], reduction="none", temperature=0.5)
    assert_close(loss, [240_000, np.log(3)], scale=0)
    expected = [[2, -2, 0], [-4 / 3, 2 / 3, 2 / 3]]
    assert_close(gradients["head" if route.strategy else "logits"], expected, working=np.float16)


@pytest.mark.parametrize("strategy", [None, "speed", "memory"])
def test_float64(strategy, x64):
    options = {k: np.float64(v) for k, v in traced_options((8,), WIDE).items()}
    inputs = logits_inputs((8,), WIDE, np.float64, ignored=0.2)
    loss, _ = Route("xla", strategy).check(**inputs, also=options, **options)
    chex.assert_type(loss, np.float64)


@pytest.mark.parametrize("strategy", [None, "speed"])
def test_float32_stays_float32_when_float64_is_enabled(strategy, x64):
    options = {"label_smoothing": 0.1, "temperature": 2.0}
    logits, labels = logits_inputs().values()
    loss, _ = Route("xla", strategy).check(logits, labels.astype(np.int64), **options)
    chex.assert_type(loss, np.float32)


@pytest.mark.parametrize(
    ("logits_type", "targets_type"), [(jnp.bfloat16, np.float32), (np.float32, np.float16)]
)
def test_targets_keep_their_own_type(logits_type, targets_type):
    logits, targets = normal(0, (4, 300), logits_type), dense_targets(1, (4, 300), targets_type)
    loss, _ = check("cross_entropy", ["logits", "labels"], logits=logits, labels=targets)
    chex.assert_type(loss, np.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_the_head_does_not_round_its_logits(dtype, implementation):
    inputs = head_inputs((9,), 300, dtype, features=64) | {"bias": normal(3, 300, dtype) + 40}
    loss = jaxloss.linear_cross_entropy(**inputs, reduction="none", implementation=implementation)
    assert_close(loss, expect("linear_cross_entropy", **inputs, reduction="none")[0])


@pytest.mark.parametrize(
    "types",
    [
        {"hidden": jnp.bfloat16},
        {"head": jnp.bfloat16},
        {"hidden": jnp.bfloat16, "head": jnp.bfloat16},
        {"hidden": np.float16, "head": jnp.bfloat16, "bias": np.float16},
    ],
    ids="+".join,
)
def test_mixed_types_promote(types):
    inputs = head_inputs() | {"bias": normal(3, 11)}
    check("linear_cross_entropy", **inputs | {k: inputs[k].astype(t) for k, t in types.items()})


@pytest.mark.parametrize("strategy", ["speed", "memory"])
def test_a_float16_mean_over_many_rows_does_not_underflow(strategy):
    """A probability divided by the row count is below float16's range, but their sums are not."""
    inputs = head_inputs((64,), 3000, np.float16)
    inputs["hidden"] = np.abs(inputs["hidden"]) * np.float16(256)
    inputs["head"] /= np.float16(1024)
    _, gradients = check("linear_cross_entropy", denominator=8192, strategy=strategy, **inputs)
    expected = expect("linear_cross_entropy", denominator=8192, **inputs)[1](1.0)["head"]
    never_a_label = np.setdiff1d(np.arange(3000), inputs["labels"])
    ratio = np.abs(gradients["head"][:, never_a_label] / expected[:, never_a_label])
    assert_close(ratio / ratio.mean(), np.ones_like(ratio), working=np.float16, scale=1)


@pytest.mark.parametrize("strategy", ["speed", "memory"])
def test_precision_reaches_every_matmul(strategy):
    def loss(hidden, head, labels):
        options = {"precision": "highest", "strategy": strategy}
        return jaxloss.linear_cross_entropy(hidden, head, labels, **options)

    program = jax.jit(jax.grad(loss, (0, 1))).lower(*head_inputs().values()).as_text()
    matmuls = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert len(matmuls) >= 3
    assert all("HIGHEST" in line for line in matmuls)
