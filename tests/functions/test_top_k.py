"""linear_top_k: its order, its ties, and rows with too few classes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    check_top_k,
    expect,
    head_inputs,
    normal,
    on_grid,
    uniform,
    without,
)
from layouts import BOTH, Place

import jaxloss


def tied(rows, classes, dtype=np.float32, features=3):
    """Few features on a grid, so that many logits are equal."""
    inputs = head_inputs(rows, classes, dtype, features=features)
    return on_grid(without(inputs, "labels") | {"bias": normal(3, classes, dtype)})


def only(kept, inputs):
    """Leaves the classes `kept` present."""
    bias = np.full_like(inputs["bias"], -np.inf)
    bias[kept] = inputs["bias"][kept]
    return inputs | {"bias": bias}


def hard_orders(inputs):
    """Inputs of one shape, for one compiled program."""
    columns = np.arange(len(inputs["bias"]), dtype=inputs["bias"].dtype)
    level = inputs | {"head": 0 * inputs["head"]}
    yield inputs
    yield level | {"bias": 0 * columns}
    yield level | {"bias": columns // 3 / 512}  # the best are the last
    yield level | {"bias": columns % 97 / 8}  # the best are far apart
    yield only([1, len(columns) // 2, -1], inputs)
    yield only([], inputs)


def assert_distinct_classes(ids, classes):
    ids = np.sort(ids)
    assert (np.diff(ids) > 0).all()
    assert 0 <= ids.min() <= ids.max() < classes


@pytest.mark.smoke
def test_every_option_and_gradient():
    inputs = tied((2, 5), 1300) | {"softcap": np.float32(6), "temperature": uniform(4, (2, 5))}
    inputs |= {"head": inputs["head"].T, "transpose_head": True, "num_classes": 1200}
    inputs["head"][1200:] = np.nan
    (_, best), _ = expect("linear_top_k", k=3, **inputs)
    wrt = ["hidden", "head", "bias", "softcap", "temperature"]
    check_top_k(wrt, k=7, exclude=np.int32(best[..., ::2]), **inputs)


# So wide a row is searched by groups, with some columns left over.
def test_order_and_ties(each_form):
    for inputs in hard_orders(tied((5,), 40_003)):
        _, ids = check_top_k(["hidden", "head", "bias"], k=5, **inputs)
        assert_distinct_classes(ids, 40_003)


def test_k_wider_than_a_tile_in_several_chunks(tiled):
    for inputs in hard_orders(tied((70,), 2305)):
        _, ids = check_top_k([], k=1100, chunk_size=32, strategy="memory", **inputs)
        assert_distinct_classes(ids, 2305)


@pytest.mark.parametrize(
    ("place", "rows", "classes", "k"),
    [
        (Place("shard_map", BOTH), 6, 24, 17),
        (Place("parallelize", BOTH), 5, 9, 9),
    ],
    ids=["wider than a shard", "padded"],
)
def test_order_and_ties_over_class_shards(place, rows, classes, k):
    for inputs in hard_orders(tied((rows,), classes)):
        _, ids = check_top_k(place=place, k=k, **inputs)
        assert_distinct_classes(ids, classes)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types(dtype, x64):
    log_probs, _ = check_top_k(k=4, **tied((5,), 30, dtype))
    chex.assert_type(log_probs, np.float64 if dtype is np.float64 else np.float32)


def test_logits_that_would_tie_in_the_inputs_type_are_ordered():
    hidden, head = np.ones(2, jnp.bfloat16), np.array([[512] * 3, [0, 0.5, 0.25]], jnp.bfloat16)
    assert jaxloss.linear_top_k(hidden, head, 3)[1].tolist() == [1, 2, 0]


@pytest.mark.parametrize("rows", [(), (0,)], ids=str)
def test_a_single_row_and_none(rows):
    check_top_k([], k=3, **tied(rows, 11))


def test_a_confident_row_keeps_its_relative_accuracy():
    inputs = {"hidden": np.ones(1, np.float32), "head": np.float32([[0, 25, 1, 0]]), "k": 2}

    def best(head):
        return jaxloss.linear_top_k(**inputs | {"head": head})[0][0]

    value, gradient = jax.jit(jax.value_and_grad(best))(inputs["head"])
    (expected, _), pull = expect("linear_top_k", **inputs)
    assert_close(value, expected[0], scale=0)
    assert_close(gradient, pull([1.0, 0.0])["head"], scale=0)


def test_a_broken_row_is_nan_throughout_and_spoils_no_other():
    inputs = tied((4,), 1300)
    (expected, _), _ = expect("linear_top_k", k=3, **inputs)
    inputs["hidden"][[1, 2], 0], expected[[1, 2]] = (np.nan, np.inf), np.nan
    log_probs, ids = jaxloss.linear_top_k(k=3, **inputs)
    assert_close(log_probs, expected)
    assert 0 <= ids.min() <= ids.max() < 1300
