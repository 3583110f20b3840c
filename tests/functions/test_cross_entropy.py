"""The options of cross_entropy, and the gradient of every floating-point input."""

import chex
import jax
import numpy as np
import pytest
from cases import Route
from helpers import (
    assert_close,
    assert_trees_close,
    check,
    dense_targets,
    expect,
    logits_inputs,
    normal,
    traced_options,
    uniform,
    value_and_gradients,
)

import jaxloss

INPUTS = logits_inputs(ignored=0.3)
LOGITS, LABELS = INPUTS.values()
TARGETS = dense_targets(2, LOGITS.shape)
TRACED = traced_options(LABELS.shape, 11)
each_label_kind = pytest.mark.parametrize("labels", [LABELS, TARGETS], ids=["integer", "dense"])


@each_label_kind
@pytest.mark.parametrize("option", TRACED)
def test_each_option_and_its_gradient(option, labels):
    check(
        "cross_entropy", ["logits", option], **INPUTS | {"labels": labels, option: TRACED[option]}
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_all_options_and_their_gradients(route, reduction):
    route.check(LOGITS, LABELS, also=TRACED, reduction=reduction, **TRACED)


def test_options_given_as_python_numbers(route):
    options = {"label_smoothing": 0.1, "z_loss": 1e-2, "softcap": 3, "temperature": 2}
    route.check(LOGITS, LABELS, denominator=7, num_classes=11, **options)


@pytest.mark.smoke
def test_dense_targets_with_all_options(implementation):
    Route(implementation).check(LOGITS, TARGETS, also=["labels", *TRACED], **TRACED)


@pytest.mark.parametrize("strategy", [None, "speed", "memory"])
def test_options_have_a_gradient_at_their_neutral_values(strategy):
    neutral = {"label_smoothing": 0, "z_loss": 0, "temperature": 1, "denominator": 4}
    options = {name: np.float32(value) for name, value in neutral.items()}
    Route("xla", strategy).check(LOGITS, LABELS, also=options, **options)


def test_gradient_of_the_targets_alone():
    one_hot = np.eye(11, dtype=np.float32)[:6]
    check("cross_entropy", ["labels"], logits=LOGITS, labels=one_hot, reduction="none")


def test_one_hot_targets_agree_with_integer_labels():
    one_hot = np.float32(LABELS[:, None] == np.arange(11))
    dense, integer = (
        value_and_gradients(jaxloss.cross_entropy, ["logits", *TRACED], INPUTS | TRACED | labels)
        for labels in ({"labels": one_hot}, {})
    )
    assert_trees_close(dense, integer)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_any_class_axis(axis, dense):
    last = logits_inputs((2, 3, 4), 5) | {"where": uniform(3, (1, 3, 1, 5)) > 0}
    last["where"][0, 1, 0, 2] = False
    if dense:
        last["labels"] = dense_targets(2, (2, 3, 4, 5)) * last["where"]
    options = traced_options((2, 3, 4), 5) | {"reduction": "none"}
    moved = {name: np.moveaxis(x, -1, axis) if x.ndim == 4 else x for name, x in last.items()}

    value, gradients, cotangent = value_and_gradients(
        jaxloss.cross_entropy, ["logits"], moved | options | {"axis": axis}
    )
    expected, pull = expect("cross_entropy", **last, **options)
    assert_close(value, expected)
    assert_close(gradients["logits"], np.moveaxis(pull(cotangent)["logits"], -1, axis))


@pytest.mark.parametrize(("rows", "classes"), [((), 5), ((3,), 1), ((2, 0), 4), ((2, 1, 3), 2)])
def test_rows_of_any_rank(rows, classes, implementation):
    inputs = logits_inputs(rows, classes)
    check("cross_entropy", reduction="none", implementation=implementation, **inputs)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint16, np.uint32, np.int64])
def test_labels_of_any_integer_type(dtype):
    labels = np.array([0, 127, 44], dtype)
    check("cross_entropy", logits=normal(0, (3, 300)), labels=labels)


@pytest.mark.parametrize("ignore_index", [0, -1, 255, None])
def test_ignore_index(ignore_index):
    labels = np.array([0, 3, ignore_index or 0, 10, 5, 1])
    check("cross_entropy", logits=LOGITS, labels=labels, ignore_index=ignore_index)


def test_boolean_weights():
    check("cross_entropy", weights=np.arange(6) % 2 == 0, **INPUTS)


@pytest.mark.parametrize("options", [{"reduction": "sum"}, {"denominator": 3.0}])
def test_negative_weights_are_allowed_when_they_are_not_the_divisor(options):
    weights = np.float32([1, -2, 0.5, -1, 3, -0.25])
    check("cross_entropy", ["logits", "weights"], weights=weights, **INPUTS, **options)


def test_microbatches_with_a_denominator_add_up_to_the_whole_mean():
    count = (LABELS >= 0).sum()
    parts = [
        jaxloss.cross_entropy(LOGITS[rows], LABELS[rows], denominator=count)
        for rows in (slice(0, 3), slice(3, 6))
    ]
    assert_close(sum(parts), expect("cross_entropy", **INPUTS)[0])


def test_host_values_give_a_jax_array():
    loss = jaxloss.cross_entropy(np.array([1.0, 2.0, 3.0]), 2)
    assert isinstance(loss, jax.Array)
    chex.assert_type(loss, np.float32)
    assert_close(loss, 0.40760596)


def test_strict_promotion_rules_are_met():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for strategy in (None, "speed"):
            Route("xla", strategy).check(LOGITS.astype("bfloat16"), LABELS, **TRACED)


def test_a_boolean_one_hot_is_a_dense_target():
    logits, labels = logits_inputs().values()
    loss = jaxloss.cross_entropy(logits, labels[:, None] == np.arange(11))
    assert_close(loss, expect("cross_entropy", logits=logits, labels=labels)[0])
