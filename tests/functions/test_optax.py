"""The three functions that stand in for optax's."""

import inspect
import unittest

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_trees_close,
    class_ids,
    dense_targets,
    normal,
    uniform,
    value_and_gradients,
)
from optax.losses import _classification_test as optax_tests

import jaxloss

DENSE, SAFE = "softmax_cross_entropy", "safe_softmax_cross_entropy"
INTEGER = "softmax_cross_entropy_with_integer_labels"
SUITES = {
    DENSE: optax_tests.SoftmaxCrossEntropyTest,
    SAFE: optax_tests.SafeSoftmaxCrossEntropyTest,
    INTEGER: optax_tests.SoftmaxCrossEntropyWithIntegerLabelsTest,
}
LOGITS = normal(0, (3, 4, 5), scale=2.0)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        (name, method)
        for name, suite in SUITES.items()
        for method in unittest.defaultTestLoader.getTestCaseNames(suite)
    ],
)
def test_optaxs_own_test_passes(name, method, monkeypatch):
    calls = []

    def ours(*arguments, **options):
        calls.append(name)
        return getattr(jaxloss, name)(*arguments, **options)

    monkeypatch.setattr(optax_tests._classification, name, ours)
    np.random.seed(0)  # optax's tests draw from NumPy's global generator
    SUITES[name](method).debug()
    assert calls


@pytest.mark.smoke
@pytest.mark.parametrize("name", SUITES)
def test_the_signature_is_optaxs(name):
    def parameters(module):
        signature = inspect.signature(getattr(module, name))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    assert parameters(jaxloss) == parameters(optax.losses)


def assert_agrees(name, wrt, **arguments):
    ours, theirs = (
        value_and_gradients(getattr(module, name), wrt, arguments)
        for module in (jaxloss, optax.losses)
    )
    assert_trees_close(ours, theirs)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("axis", "where_shape"),
    [
        (-1, (3, 4, 5)),
        (1, (3, 5)),
        (0, (3, 1, 1)),
        ((2, 0), (3, 4, 5)),
        ((0, 1), (5,)),
        (None, (3, 4, 5)),
    ],
)
def test_dense_targets_read_axis_and_where_as_optax_does(axis, where_shape):
    where = np.arange(np.prod(where_shape)).reshape(where_shape) % 3 != 1
    targets = dense_targets(1, LOGITS.shape)
    assert_agrees(DENSE, ["logits"], logits=LOGITS, labels=targets, axis=axis, where=where)


@pytest.mark.parametrize("name", [DENSE, SAFE])
@pytest.mark.parametrize("classes", [5, 1300])
def test_dense_targets_may_be_negative_as_in_optax(name, classes):
    targets = normal(1, (4, classes))
    targets[0], targets[1, :2], targets[1, 2:] = 0, [1, -1], 0
    assert_agrees(name, ["logits", "labels"], logits=normal(0, (4, classes)), labels=targets)


@pytest.mark.parametrize(("axis", "rows"), [(1, (3, 5)), ((2, 0), (4,)), ((-2, -1), (3,))])
def test_integer_labels_read_axis_and_where_as_optax_does(axis, rows):
    labels = class_ids(1, rows, LOGITS.size // np.prod(rows))
    where = uniform(2, rows) > 0.9
    assert_agrees(INTEGER, ["logits"], logits=LOGITS, labels=labels, axis=axis)
    losses = jaxloss.softmax_cross_entropy_with_integer_labels(LOGITS, labels, axis, where)
    unmasked = optax.softmax_cross_entropy_with_integer_labels(LOGITS, labels, axis)
    assert_close(losses, np.where(where, unmasked, 0))


@pytest.mark.parametrize("name", [DENSE, SAFE])
@pytest.mark.parametrize("dtype", [bool, np.int32, jnp.bfloat16])
def test_dense_targets_may_have_any_type(name, dtype):
    targets = (uniform(1, LOGITS.shape) > 1.2).astype(dtype)
    expected = getattr(optax.losses, name)(LOGITS, np.float32(targets))
    assert_close(getattr(jaxloss, name)(LOGITS, targets), expected)


def test_a_row_with_no_unmasked_class_has_no_gradient():
    def total(logits):
        where = np.array([[False] * 5, [True] * 5])
        return jaxloss.softmax_cross_entropy_with_integer_labels(
            logits, np.arange(2), -1, where
        ).sum()

    gradient = jax.grad(total)(LOGITS[0, :2])
    np.testing.assert_array_equal(gradient != 0, [[False] * 5, [True] * 5])


@pytest.mark.parametrize("name", SUITES)
def test_unlike_optax_losses_are_float32(name):
    labels = np.int32([0]) if name == INTEGER else np.array([[1, 0, 0]], jnp.bfloat16)
    loss = getattr(jaxloss, name)(np.array([[16, 10, 10]], jnp.bfloat16), labels)
    chex.assert_type(loss, np.float32)
    assert_close(loss, [np.log1p(2 * np.exp(-6))])


@pytest.mark.parametrize("label", [-1, -100])
def test_unlike_optax_every_negative_label_is_invalid(label):
    with pytest.raises(ValueError, match="labels"):
        jaxloss.softmax_cross_entropy_with_integer_labels(LOGITS[0, 0], label)
    assert np.isnan(
        jaxloss.softmax_cross_entropy_with_integer_labels(LOGITS[0, 0], jnp.int32(label))
    )


def test_unlike_optax_a_masked_label_costs_infinity():
    arguments = {"logits": LOGITS[0, 0], "labels": np.int32(2), "where": np.arange(5) != 2}
    assert np.isfinite(optax.softmax_cross_entropy_with_integer_labels(**arguments))
    assert jaxloss.softmax_cross_entropy_with_integer_labels(**arguments) == np.inf


def test_rows_masked_afterwards_have_optaxs_zero_gradient():
    logits, labels = jnp.arange(6.0).reshape(2, 3), jnp.array([1, -100])

    def gradient(library):
        losses = library.softmax_cross_entropy_with_integer_labels
        return jax.grad(lambda x: jnp.where(labels >= 0, losses(x, labels), 0).sum())(logits)

    assert_close(gradient(jaxloss), gradient(optax))
