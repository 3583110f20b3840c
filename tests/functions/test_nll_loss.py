"""nll_loss."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    assert_gradients_close,
    class_ids,
    dense_targets,
    expect,
    normal,
    uniform,
    value_and_gradients,
)

import jaxloss

inf, nan = np.inf, np.nan
LOGITS = normal(0, (2, 3, 7))
WEIGHTS = {"weights": uniform(1, (2, 3)), "class_weights": uniform(2, 7)}


@pytest.mark.smoke
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"denominator": 4}], ids=str)
@pytest.mark.parametrize("dense", [False, True])
def test_after_log_softmax_it_is_cross_entropy(dense, options):
    labels = dense_targets(3, LOGITS.shape) if dense else class_ids(3, (2, 3), 7, ignored=0.3)
    arguments = {"logits": LOGITS, "labels": labels} | WEIGHTS | options

    def composed(logits, labels, **options):
        labels = jnp.moveaxis(labels, -1, 1) if dense else labels
        log_probs = jnp.moveaxis(jaxloss.log_softmax(logits), -1, 1)
        return jaxloss.nll_loss(log_probs, labels, axis=1, **options)

    wrt = ["logits", *WEIGHTS, *["labels"] * dense]
    value, gradients, cotangent = value_and_gradients(composed, wrt, arguments)
    expected, pull = expect("cross_entropy", **arguments)
    assert_close(value, expected)
    assert_gradients_close(gradients, pull(cotangent), arguments)


def row_losses(log_probs, labels, **options):
    arguments = {"log_probs": log_probs, "labels": labels, "reduction": "none"} | options
    ones = np.ones(len(labels), np.float32)
    loss, gradients, _ = value_and_gradients(jaxloss.nll_loss, ["log_probs"], arguments, ones)
    return loss, gradients["log_probs"]


def test_log_probs_are_not_normalised_and_the_loss_is_float32():
    loss, gradient = row_losses(np.array([[-1, -2, -3]], jnp.bfloat16), np.int32([1]))
    chex.assert_trees_all_equal(loss, np.float32([2]), strict=True)
    chex.assert_trees_all_equal(gradient, np.array([[0, -1, 0]], jnp.bfloat16), strict=True)


@pytest.mark.parametrize(
    "labels", [np.int32([1, 0, IGNORED, 0]), np.float32([[0, 1], [1, 0], [0, 0], [1, 0]])]
)
def test_absent_classes_and_dropped_rows(labels):
    log_probs = np.float32([[-inf, -1], [-inf, 0], [nan, nan], [nan, nan]])
    loss, gradient = row_losses(log_probs, labels, weights=np.float32([1, 1, 1, 0]))
    assert_close(loss, [1, inf, 0, 0])
    assert_close(gradient, [[0, -1], [-1, 0], [0, 0], [0, 0]])


@pytest.mark.parametrize("labels", [np.int32([-1, 2, 1]), np.float32([[2, -1], [-1, 0], [0, 1]])])
def test_an_invalid_traced_label_spoils_its_row(labels):
    loss, gradient = row_losses(-np.ones((3, 2), np.float32), labels)
    assert_close(loss, [nan, nan, 1])
    assert_close(gradient, [[nan, nan], [nan, nan], [0, -1]])


def test_no_counted_row_gives_zero():
    loss, gradient = jax.value_and_grad(jaxloss.nll_loss)(LOGITS, np.full((2, 3), IGNORED))
    assert loss == 0
    np.testing.assert_array_equal(gradient, 0)


def test_class_ids_read_only_their_own_column():
    loss, gradient = row_losses(np.float32([[nan, -1], [nan, -1]]), np.int32([1, 0]))
    assert_close(loss, [1, nan])
    assert_close(gradient[0], [0, -1])
