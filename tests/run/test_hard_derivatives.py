"""Derivatives off the path of one plain gradient, at inputs where a formula gives NaN or 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, assert_close, expect, head_inputs, normal
from layouts import DATA, make_mesh

import jaxloss

inf, nan, LOWEST = np.inf, np.nan, np.finfo(np.float32).min
each_mode = pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd])
pytestmark = pytest.mark.smoke


@each_mode
def test_a_label_whose_logit_is_zero(derivative):
    gradient = derivative(jaxloss.cross_entropy)
    assert_close(gradient(jnp.zeros(3), 0), [-2 / 3, 1 / 3, 1 / 3])
    assert_close(derivative(gradient)(jnp.zeros(3), 0), np.eye(3) / 3 - 1 / 9)


@each_mode
@pytest.mark.parametrize("ignored", [[-99, -98, -97], [-inf] * 3, [LOWEST] * 3, "padding"], ids=str)
def test_the_temperature_beside_an_ignored_row(derivative, ignored):
    function, logits, labels = jaxloss.cross_entropy, [[-99, -98, -97], ignored], [0, IGNORED]
    if ignored == "padding":
        function, logits, labels = jaxloss.parallelize(function, make_mesh(), DATA), logits[:1], [0]
    slope = derivative(lambda t: function(np.float32(logits), labels, temperature=t))
    assert_close(slope(1.0), -1.5752104)
    assert_close(derivative(slope)(1.0), 3.574825)


@each_mode
def test_the_temperature_beside_the_lowest_number(derivative):
    def distilled(t):
        student, teacher = np.float32([[1, 2, 0]]), np.float32([[2, 1, LOWEST]])
        return t**2 * jaxloss.distillation_loss(student, teacher, temperature=t)

    def labelled(t):
        return jaxloss.cross_entropy(np.float32([1, 2, LOWEST]), 0, temperature=t)

    assert_close(derivative(distilled)(2.0), 1.136988)
    assert_close(derivative(labelled)(0.9), -0.928810)


@each_mode
def test_a_loss_that_only_its_weight_keeps_finite(derivative):
    def loss(logits):
        return jaxloss.cross_entropy(logits, 0, label_smoothing=0.3, temperature=0.5)

    logits = np.float32([0, 0, LOWEST])
    assert_close(loss(logits), -0.2 * np.float64(LOWEST))
    assert_close(derivative(loss)(logits), [-0.6, 0.8, -0.2])


@pytest.mark.parametrize("trained", [0, (0, 1)], ids=["frozen", "trained"])
@pytest.mark.parametrize("fault", ["label", "hidden"])
def test_a_spoiled_row_that_is_masked_afterwards(fault, trained):
    clean = head_inputs()
    hidden, head, labels = (x.copy() for x in clean.values())
    hidden[0], labels[0] = (hidden[0], -1) if fault == "label" else (nan, labels[0])
    keep = np.arange(6) > 0

    def total(hidden, head):
        return jnp.where(keep, jaxloss.linear_log_probs(hidden, head, jnp.array(labels)), 0).sum()

    gradient = jax.tree.leaves(jax.grad(total, trained)(hidden, head))[0]
    np.testing.assert_array_equal(gradient[0], 0)
    assert_close(gradient, expect("linear_log_probs", **clean)[1](keep)["hidden"])


@each_mode
def test_the_weight_of_an_infinite_loss_that_is_masked_afterwards(derivative):
    def total(weights):
        logits = np.float32([[-inf, 0], [0, 0]])
        losses = jaxloss.cross_entropy(logits, [0, 0], weights=weights, reduction="none")
        return jnp.where(np.array([False, True]), losses, 0).sum()

    assert_close(derivative(total)(jnp.ones(2)), [0, np.log(2)])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_of_nan_that_is_masked_afterwards(name):
    x, cotangent = np.float32([[nan, 0], [nan, 0], [0, 0]]), np.float32([[0, 0], [1, 0], [1, -1]])
    slope = 1 if name == "log_softmax" else 0.5
    (gradient,) = jax.vjp(getattr(jaxloss, name), x)[1](cotangent)
    assert_close(gradient, [[0, 0], [nan, nan], [slope, -slope]])


def test_the_curvature_of_twice_the_entropy_beside_padding():
    hidden, head, _ = head_inputs().values()

    def curvature(head, **options):
        def objective(hidden):
            both = jaxloss.linear_log_probs(hidden, head, [0] * 6, return_entropy=True, **options)
            return 2 * both[1].sum()

        return jax.jvp(jax.grad(objective), (hidden,), (normal(5, hidden.shape),))[1]

    assert_close(curvature(head, num_classes=8), curvature(head[:, :8]))


@each_mode
def test_an_absent_class_passes_on_no_infinite_slope(derivative):
    def loss(probabilities):
        return jaxloss.cross_entropy(jnp.log(probabilities), 0, label_smoothing=0.5)

    assert_close(derivative(loss)(jnp.array([0.5, 0.5, 0.0]))[:2], [-0.5, 0.5])


@each_mode
def test_an_invalid_label_spoils_every_mode(derivative):
    assert np.isnan(derivative(jaxloss.cross_entropy)(-jnp.ones(3), jnp.int32(3))).all()
