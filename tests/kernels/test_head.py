"""linear_cross_entropy over several chunks of rows and tiles of classes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    check,
    class_ids,
    cotangent_like,
    expect,
    head_inputs,
    normal,
    teacher_inputs,
    traced_options,
    without,
)

import jaxloss

ROWS, CLASSES = 2200, 2305
each_strategy = pytest.mark.parametrize("strategy", ["speed", "memory"])


def large_inputs(dtype=np.float32, rows=(ROWS,), ignored=0.0):
    inputs = head_inputs(rows, CLASSES, dtype, ignored, features=24)
    return inputs | {"bias": normal(3, CLASSES, dtype)}


@pytest.mark.smoke
@each_strategy
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_sizes_that_divide_nothing(strategy, dtype, each_tiling):
    check("linear_cross_entropy", strategy=strategy, reduction="sum", **large_inputs(dtype))


@each_strategy
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_tied_head_with_every_option_and_ignored_rows(strategy, reduction, tiled):
    inputs = large_inputs(rows=(4, ROWS // 4), ignored=0.3)
    inputs |= {"head": inputs["head"].T, "labels": np.minimum(inputs["labels"], 2099)}
    options = traced_options((4, ROWS // 4), CLASSES)
    static = {"transpose_head": True, "num_classes": 2100, "reduction": reduction}
    wrt = ["hidden", "head", "bias", *options]
    check("linear_cross_entropy", wrt, strategy=strategy, **inputs, **options, **static)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", ["hidden", "head", "bias"])
def test_one_input_trained_and_the_rest_frozen(trained, reduction, each_tiling):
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


@each_strategy
def test_a_heavy_row_costs_the_others_no_accuracy_in_float16(strategy):
    inputs = head_inputs((8,), 200_000, np.float16)
    inputs |= {"head": inputs["head"] + np.float16(1), "weights": np.float32([1e4] + [1] * 7)}
    options = {"reduction": "sum", "strategy": strategy}
    _, gradients = check("linear_cross_entropy", **inputs, **options)
    expected = expect("linear_cross_entropy", **inputs, **options)[1](cotangent_like(np.float32(0)))
    errors = np.linalg.norm(gradients["hidden"] - expected["hidden"], axis=1)
    assert (errors < 1e-3 * np.linalg.norm(expected["hidden"], axis=1)).all()


@each_strategy
def test_float16_tiles_hold_a_gradient_of_any_size(strategy):
    inputs = head_inputs((5,), 9, np.float16) | {"bias": np.float16([5000] + [0] * 8)}
    options = {"z_loss": 10.0, "denominator": 1e4, "strategy": strategy}
    check("linear_cross_entropy", **inputs, **options)
    teacher = teacher_inputs((5,), 9) | {"teacher_bias": np.float32([-1e6] + [0] * 8)}
    student = without(inputs, "labels", "bias") | {"beta": 1, "denominator": 1e4}
    check("linear_distillation_loss", **student, **teacher, strategy=strategy)


@pytest.mark.parametrize("rows", [3, 1100])
def test_a_hidden_size_of_zero_leaves_the_bias(rows):
    inputs = {
        "hidden": np.zeros((rows, 0), "f"),
        "head": np.zeros((0, 7), "f"),
        "bias": normal(0, 7),
    }
    labels = class_ids(1, rows, 7)
    function = partial(jaxloss.linear_cross_entropy, labels=labels)
    loss, gradients = jax.value_and_grad(lambda x: function(**x))(inputs)
    expected, pull = expect(
        "cross_entropy", logits=np.tile(inputs["bias"], (rows, 1)), labels=labels
    )
    assert_close(loss, expected)
    assert_close(gradients["bias"], pull(1.0)["logits"].sum(0))
    assert_close(
        jax.jvp(lambda x: function(**x), (inputs,), (gradients,))[1], (gradients["bias"] ** 2).sum()
    )
