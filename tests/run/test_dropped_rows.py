"""Rows that are ignored, have weight 0 or have an all-zero target."""

import chex
import jax
import numpy as np
import pytest
from cases import Route
from helpers import IGNORED, assert_close, dense_targets, expect, logits_inputs, traced_options

import jaxloss

CLASSES = 1100
LOGITS, LABELS = logits_inputs((7,), CLASSES).values()
TRACED = traced_options((7,), CLASSES)
xla_routes = pytest.mark.parametrize("strategy", [None, "speed", "memory"])


def assert_all_zero(tree):
    chex.assert_trees_all_equal(tree, jax.tree.map(np.zeros_like, tree))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_dropped_rows_add_exactly_nothing_whatever_they_hold(route, reduction):
    logits, labels, weights = LOGITS.copy(), LABELS.copy(), TRACED["weights"].copy()
    logits[[0, 2]], logits[3] = np.nan, np.inf
    labels[[0, 3, 4, 5]] = IGNORED, IGNORED, CLASSES, -1
    weights[[2, 4, 5]] = 0
    options = TRACED | {"weights": weights, "reduction": reduction}
    also = TRACED.keys() - {"weights", "class_weights"}
    _, gradients = route.check(logits, labels, also=sorted(also), **options)
    assert_all_zero(np.asarray(gradients[route.inputs[0]])[[0, 2, 3, 4, 5]])


def test_all_zero_targets_are_dropped_from_the_mean_and_from_smoothing(implementation):
    logits, targets = LOGITS.copy(), dense_targets(2, LOGITS.shape)
    logits[1], targets[[1, 4]] = np.nan, 0
    _, gradients = Route(implementation).check(logits, targets, also=TRACED, **TRACED)
    assert_all_zero(np.asarray(gradients["logits"])[[1, 4]])


@xla_routes
def test_a_class_weight_of_zero_drops_the_row(strategy):
    logits = LOGITS.copy()
    logits[0] = np.nan
    class_weights = np.float32(np.arange(CLASSES) != LABELS[0])
    Route("xla", strategy).check(logits, LABELS, class_weights=class_weights)


@xla_routes
@pytest.mark.parametrize(
    "options",
    [
        {"weights": np.zeros(7, np.float32)},
        {"denominator": np.float32(0)},
        {"denominator": 0},
    ],
    ids=["weights", "traced denominator", "denominator"],
)
def test_a_divisor_of_zero_gives_zero(strategy, options):
    assert_all_zero(Route("xla", strategy).run(LOGITS, LABELS, **options))


@pytest.mark.smoke
@xla_routes
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_weight_of_zero_has_its_true_gradient(strategy, reduction):
    route = Route("xla", strategy)
    weights = np.float32([0, 1, 2, 0, 0, 1, 0.5])
    _, gradients = route.check(LOGITS, LABELS, ["weights"], weights=weights, reduction=reduction)
    assert np.all(gradients["weights"] != 0)


@xla_routes
def test_a_zero_weight_row_without_a_finite_loss_spoils_no_gradient(strategy):
    logits, labels = LOGITS.copy(), LABELS.copy()
    logits[0], labels[1] = np.nan, CLASSES
    options = TRACED | {"weights": np.float32([0, 0, 1, 1, 2, 1, 1])}
    _, gradients = Route("xla", strategy).check(logits, labels, also=options, **options)
    assert_all_zero(gradients["weights"][:2])


@xla_routes
def test_a_class_weight_of_zero_has_its_true_gradient(strategy):
    class_weights = np.float32(np.arange(CLASSES) != LABELS[0])
    Route("xla", strategy).check(LOGITS, LABELS, ["class_weights"], class_weights=class_weights)


def test_an_all_zero_target_has_its_true_gradient():
    def loss(targets):
        return jaxloss.cross_entropy(LOGITS, targets, reduction="sum")

    assert_close(jax.grad(loss)(np.zeros_like(LOGITS)), -expect("log_softmax", x=LOGITS)[0])


def test_host_labels_may_be_invalid_in_rows_of_weight_zero():
    arguments = {
        "logits": LOGITS[:2],
        "labels": np.array([CLASSES, 3]),
        "weights": np.array([0.0, 1.0]),
    }
    assert_close(jaxloss.cross_entropy(**arguments), expect("cross_entropy", **arguments)[0])


@pytest.mark.parametrize("dense", [False, True])
def test_the_infinite_weight_of_an_unseen_class_reaches_no_other_row(dense):
    logits, labels = np.zeros((3, 4), np.float32), np.int32([0, 1, 3])
    loss, gradient = jax.value_and_grad(jaxloss.cross_entropy)(
        logits,
        np.eye(4, dtype=np.float32)[labels] if dense else labels,
        weights=labels < 3,
        class_weights=np.float32([1, 2, np.inf, np.inf]),
    )
    assert_close(loss, np.log(4))
    assert_close(gradient, (0.25 - np.eye(4)[labels]) * [[1 / 3], [2 / 3], [0]])


def test_a_row_whose_teacher_has_no_class_is_left_out_of_the_mean():
    student, teacher = np.zeros((2, 2), np.float32), np.float32([[0, -np.inf], [0, 0]])
    loss = jaxloss.distillation_loss(student, teacher, where=np.array([[True], [False]]))
    assert_close(loss, np.log(2))
