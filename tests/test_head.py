"""linear_cross_entropy over several chunks of rows and tiles of classes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, assert_close, check, expect, head_inputs, normal, traced_options

import jaxloss

ROWS, CLASSES = 2200, 2305
each_strategy = pytest.mark.parametrize("strategy", ["speed", "memory"])


def large_inputs(dtype=np.float32, rows=(ROWS,), ignored=0.0):
    inputs = head_inputs(rows, CLASSES, dtype, ignored, features=24)
    return inputs | {"bias": normal(3, CLASSES, dtype)}


@pytest.mark.smoke
@each_strategy
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_sizes_that_divide_nothing(strategy, dtype):
    check("linear_cross_entropy", strategy=strategy, reduction="sum", **large_inputs(dtype))


@each_strategy
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_tied_head_with_every_option_and_ignored_rows(strategy, reduction):
    inputs = large_inputs(rows=(4, ROWS // 4), ignored=0.3)
    inputs |= {"head": inputs["head"].T, "labels": np.minimum(inputs["labels"], 2099)}
    options = traced_options((4, ROWS // 4), CLASSES)
    static = {"transpose_head": True, "num_classes": 2100, "reduction": reduction}
    wrt = ["hidden", "head", "bias", *options]
    check("linear_cross_entropy", wrt, strategy=strategy, **inputs, **options, **static)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", ["hidden", "head", "bias"])
def test_one_input_trained_and_the_rest_frozen(trained, reduction):
    inputs = large_inputs(jnp.bfloat16, rows=(1100,), ignored=0.05)
    check("linear_cross_entropy", [trained], reduction=reduction, **inputs)


@each_strategy
def test_a_tied_head_through_the_kernels(strategy, interpreter):
    inputs = large_inputs(jnp.bfloat16, rows=(3, 13), ignored=0.3)
    inputs |= {"head": inputs["head"].T, "transpose_head": True}
    check("linear_cross_entropy", strategy=strategy, implementation=interpreter, **inputs)


@each_strategy
def test_any_pattern_of_ignored_rows_in_one_compiled_program(strategy):
    hidden, head, labels = head_inputs((ROWS,), 300).values()
    row = np.arange(ROWS)

    @jax.jit
    @jax.value_and_grad
    def step(arrays, labels):
        return jaxloss.linear_cross_entropy(**arrays, labels=labels, strategy=strategy)

    for kept in (row < 0, row == ROWS - 1, row < 1024, row <= 1024, row % 2 == 1, row > 100):
        arrays = {"hidden": np.where(kept[:, None], hidden, np.nan), "head": head}
        marked = np.where(kept, labels, IGNORED)
        loss, gradients = step(arrays, marked)
        expected, pull = expect("linear_cross_entropy", **arrays, labels=marked)
        assert_close(loss, expected)
        for name, gradient in gradients.items():
            assert_close(gradient, pull(1.0)[name], name=name)


@pytest.mark.parametrize(
    ("rows", "features", "classes"), [((), 8, 5), ((2, 0), 8, 5), ((3,), 1, 2), ((2, 1, 3), 4, 1)]
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_of_any_rank_and_tiny_heads(rows, features, classes, reduction):
    inputs = head_inputs(rows, classes, features=features)
    check("linear_cross_entropy", reduction=reduction, **inputs)


def test_an_embedding_used_at_both_ends_gets_both_gradients():
    embedding, tokens = normal(0, (11, 8)), np.array([1, 4, 4, 7, 0, 2])

    def loss(embedding):
        hidden = embedding[tokens[:-1]]
        return jaxloss.linear_cross_entropy(hidden, embedding, tokens[1:], transpose_head=True)

    arguments = {"hidden": embedding[tokens[:-1]], "head": embedding, "labels": tokens[1:]}
    expected = expect("linear_cross_entropy", transpose_head=True, **arguments)[1](1.0)
    np.add.at(expected["head"], tokens[:-1], expected["hidden"])
    assert_close(jax.jit(jax.grad(loss))(embedding), expected["head"])


@each_strategy
def test_a_float16_loss_scale_does_not_overflow(strategy):
    inputs = head_inputs((512,), 300, np.float16)

    def scaled(head):
        return 2.0**17 * jaxloss.linear_cross_entropy(**inputs | {"head": head}, strategy=strategy)

    expected = expect("linear_cross_entropy", **inputs)[1](2.0**17)["head"]
    assert_close(jax.jit(jax.grad(scaled))(inputs["head"]), expected, working=np.float16)


@each_strategy
def test_float16_tiles_leave_room_for_a_large_z_loss(strategy):
    inputs = head_inputs((5,), 9, np.float16, 0.0) | {"bias": np.float16([60] + [0] * 8)}
    check("linear_cross_entropy", strategy=strategy, z_loss=1.0, **inputs)
