"""The reference is right: its values by direct formulas, its gradients by finite differences."""

import jax
import numpy as np
import pytest
from helpers import (
    IGNORED,
    cotangent_like,
    dense_targets,
    head_inputs,
    logits_inputs,
    normal,
    teacher_inputs,
    uniform,
    without,
)
from row_functions import DERIVATIVES, blended, curved

from jaxloss.selfcheck import reference

ROWS, CLASSES = (2, 3), 7
LOGITS = logits_inputs(ROWS, CLASSES, np.float64)["logits"]
LABELS = np.array([[0, 4, IGNORED], [2, 2, 5]])
WHERE = (np.arange(CLASSES) != 1).reshape(1, 1, -1)
TARGETS = dense_targets(3, LOGITS.shape, np.float64)
HEAD = without(head_inputs(ROWS, CLASSES, np.float64), "labels") | {"bias": normal(4, CLASSES)}
TIED = HEAD | {"head": HEAD["head"].T, "transpose_head": True}
WEIGHTS = uniform(5, ROWS) * (LABELS != 4)
SHAPING = {"softcap": 3.0, "temperature": 0.7}
OPTIONS = SHAPING | {
    "weights": WEIGHTS,
    "class_weights": uniform(6, CLASSES),
    "label_smoothing": 0.2,
    "z_loss": 0.1,
}
REDUCTIONS = [{}, {"denominator": 2.5}, {"reduction": "sum"}, {"reduction": "none"}]
TEACHER = teacher_inputs(ROWS, CLASSES) | {"teacher_bias": normal(7, CLASSES), "teacher_softcap": 2}
SEVERAL = np.stack([LABELS, np.where(LABELS == 0, IGNORED, LABELS), np.minimum(LABELS, 3)], -1)
EXCLUDE = {"exclude": np.stack([np.full(ROWS, -1), np.where(LABELS == 2, 1, 6)], -1)}
TEMPERATURES = {"temperature": uniform(12, ROWS)}
PER_ROW = TEMPERATURES | {"label_smoothing": uniform(13, ROWS) / 2, "z_loss": uniform(14, ROWS)}
ROW_LOSS = HEAD | SHAPING | {"data": normal(15, ROWS), "weights": WEIGHTS}

CALLS = [
    ("softmax", {"x": LOGITS, "where": WHERE}),
    ("log_softmax", {"x": LOGITS, "where": WHERE}),
    *[
        ("cross_entropy", {"logits": LOGITS} | labels | OPTIONS | reduction)
        for labels in ({"labels": LABELS, "where": WHERE, "num_classes": 6}, {"labels": TARGETS})
        for reduction in REDUCTIONS
    ],
    ("nll_loss", {"log_probs": LOGITS, "labels": LABELS, "weights": WEIGHTS}),
    ("nll_loss", {"log_probs": LOGITS, "labels": TARGETS, "denominator": 2.5}),
    ("linear_cross_entropy", HEAD | OPTIONS | {"labels": LABELS}),
    ("linear_log_probs", TIED | SHAPING | {"labels": LABELS, "num_classes": 6}),
    ("linear_log_probs", HEAD | SHAPING | {"labels": LABELS, "return_entropy": True}),
    *[
        ("linear_distillation_loss", HEAD | TEACHER | SHAPING | {"weights": WEIGHTS} | options)
        for options in ({"beta": 0}, {"beta": 1, "num_classes": 6}, {"beta": 0.3, "denominator": 2})
    ],
    ("linear_cross_entropy", HEAD | OPTIONS | PER_ROW | EXCLUDE | {"labels": LABELS}),
    ("log_probs", {"logits": LOGITS, "labels": SEVERAL, "where": WHERE, "return_entropy": True}),
    ("linear_top_k", HEAD | SHAPING | TEMPERATURES | EXCLUDE | {"k": CLASSES}),
    *[
        ("linear_row_loss", ROW_LOSS | {"function": f, "derivative": DERIVATIVES[f], "labels": ids})
        for f in (curved, blended)
        for ids in (LABELS, SEVERAL)
    ],
    *[
        ("linear_distillation_loss", HEAD | TEACHER | SHAPING | {"labels": LABELS} | options)
        for options in (
            {"label_weight": 0.3, "weights": WEIGHTS},
            {"label_weight": uniform(16, ROWS), "beta": 0.3} | TEMPERATURES | EXCLUDE,
        )
    ],
]


@pytest.mark.smoke
@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_gradients_match_finite_differences(name, arguments):
    def function(**arguments):
        value, pull = getattr(reference, name)(**arguments)
        return (value[0] if name == "linear_top_k" else value), pull

    value, pull = function(**arguments)
    cotangent = cotangent_like(value)
    gradients = pull(cotangent)

    def paired(**changed):
        products = jax.tree.map(np.multiply, cotangent, function(**arguments | changed)[0])
        return sum(leaf[np.isfinite(leaf)].sum() for leaf in jax.tree.leaves(products))

    floats = {key for key, value in arguments.items() if np.asarray(value).dtype.kind == "f"}
    for key in (floats | arguments.keys() & {"denominator"}) - TEACHER.keys() - {"beta"}:
        point = np.asarray(arguments[key], np.float64)
        step = normal(8, point.shape, np.float64, scale=1e-6)
        difference = (paired(**{key: point + step}) - paired(**{key: point - step})) / 2
        assert gradients[key].shape == point.shape
        np.testing.assert_allclose((gradients[key] * step).sum(), difference, 1e-6, err_msg=key)


def test_cross_entropy_is_its_formula():
    z = 3.0 * np.tanh(LOGITS / 3.0) / 0.7
    logsumexp = np.log(np.exp(z).sum(-1))
    smoothed = 0.8 * TARGETS + 0.2 / CLASSES
    losses = (smoothed * (logsumexp[..., None] - z)).sum(-1) + 0.1 * logsumexp**2
    weights = WEIGHTS * (TARGETS @ OPTIONS["class_weights"]) / TARGETS.sum(-1)
    value, _ = reference.cross_entropy(LOGITS, TARGETS, **OPTIONS)
    np.testing.assert_allclose(value, np.average(losses, weights=weights), 1e-13)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_distillation_is_its_formula(beta):
    student = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
    teacher = TARGETS / TARGETS.sum(-1, keepdims=True)
    mixture = beta * teacher + (1 - beta) * student

    def kl(p, q):
        return (p * np.log(p / q)).sum(-1).mean()

    between = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    expected = {0: kl(teacher, student), 1: kl(student, teacher)}.get(beta, between)
    value, _ = reference.distillation_loss(LOGITS, np.log(TARGETS), beta=beta)
    np.testing.assert_allclose(value, expected, 1e-13)


def test_labels_add_a_cross_entropy_at_temperature_one_beside_a_wider_teacher():
    options = {"num_classes": 6, "reduction": "none"}
    divergence, _ = reference.distillation_loss(LOGITS, TARGETS, temperature=2.0, **options)
    labelled, _ = reference.cross_entropy(LOGITS, LABELS, **options)
    wider = np.concatenate([TARGETS, np.full_like(TARGETS, np.nan)], -1)
    value, _ = reference.distillation_loss(
        LOGITS, wider, temperature=2.0, labels=LABELS, label_weight=0.3, **options
    )
    np.testing.assert_allclose(value, (divergence + 0.3 * labelled) * (LABELS != IGNORED), 1e-13)


def test_several_labels_and_the_top_k_of_a_row_with_ties():
    inputs = {"hidden": [1.0], "head": np.log([[1.0, 3.0, 9.0, 1.0, 3.0]]), "exclude": [2, -1]}
    (log_probs, ids), _ = reference.linear_top_k(**inputs, k=5)
    np.testing.assert_allclose(np.exp(log_probs), np.array([3, 3, 1, 1, 0]) / 8, 1e-13)
    assert ids.tolist() == [1, 4, 0, 3, 2]
    log_probs, _ = reference.linear_log_probs(**inputs, labels=[4, IGNORED, 2, 4])
    np.testing.assert_allclose(np.exp(log_probs), [3 / 8, 1, 0, 3 / 8], 1e-13)


def test_small_losses_keep_their_relative_accuracy():
    value, pull = reference.cross_entropy([100.0, 0.0, 0.0], 0)
    np.testing.assert_allclose(value, 2 * np.exp(-100), 1e-14)
    np.testing.assert_allclose(pull(1.0)["logits"], np.exp(-100) * np.array([-2, 1, 1]), 1e-14)


def test_row_stats_of_a_row_with_ties():
    stats = reference.row_stats(np.log([1.0, 3.0, 1.0, 3.0]), 2, weights=0.5)
    assert stats == pytest.approx(
        {
            "loss": np.log(8),
            "weight": 0.5,
            "log_prob": -np.log(8),
            "logsumexp": np.log(8),
            "entropy": np.log(8) - 0.75 * np.log(3),
            "prediction": 1,
            "rank": 3,
            "valid": True,
        }
    )
