"""Agreement with PyTorch over the shared options, and the deliberate differences."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    assert_trees_close,
    class_ids,
    dense_targets,
    normal,
    uniform,
)

import jaxloss

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

# PyTorch has the classes on axis 1.
SCORES = normal(0, (4, 7, 3), scale=2.0)
LABELS = class_ids(1, (4, 3), 7, ignored=0.25)
TARGETS = np.moveaxis(dense_targets(2, (4, 3, 7)), -1, 1)
CLASS_WEIGHTS = uniform(3, 7)


def ours(name, scores, labels, **options):
    loss = partial(getattr(jaxloss, name), labels=labels, axis=1, **options)
    value, pull = jax.vjp(loss, scores)
    return value, *pull(np.ones_like(value))


def theirs(name, scores, labels, class_weights=None, **options):
    scores = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    labels = torch.tensor(labels.astype(np.int64 if labels.dtype.kind == "i" else np.float64))
    weight = None if class_weights is None else torch.tensor(np.float64(class_weights))
    value = getattr(torch.nn.functional, name)(scores, labels, weight, **options)
    value.sum().backward()
    return value.detach().numpy(), scores.grad.numpy()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("name", "labels", "options"),
    [
        ("cross_entropy", LABELS, {}),
        ("cross_entropy", LABELS, {"class_weights": CLASS_WEIGHTS}),
        ("cross_entropy", np.maximum(LABELS, 0), {"label_smoothing": 0.2, "ignore_index": 0}),
        ("cross_entropy", TARGETS, {}),
        ("cross_entropy", TARGETS, {"label_smoothing": 0.2}),
        ("nll_loss", LABELS, {}),
        ("nll_loss", LABELS, {"class_weights": CLASS_WEIGHTS}),
    ],
)
def test_shared_options_agree(name, labels, options, reduction):
    results = [
        side(name, SCORES, labels, reduction=reduction, **options) for side in (ours, theirs)
    ]
    assert_trees_close(*results)


def both(scores, labels, **options):
    scores, labels = np.float32(scores), np.asarray(labels)
    return [side("cross_entropy", scores, labels, **options) for side in (ours, theirs)]


def test_class_weights_with_smoothing_never_push_away_from_the_label():
    options = {"class_weights": np.float32([0.01, 10, 10]), "label_smoothing": 0.1}
    (_, our_gradient), (_, their_gradient) = both([[0, 0, 0]], [0], **options)
    assert our_gradient[0, 0] < 0 < their_gradient[0, 0]


def test_class_weights_give_one_hot_targets_the_mean_of_integer_labels():
    logits, options = SCORES[:2, :, 0], {"class_weights": CLASS_WEIGHTS}
    (our_loss, _), (their_loss, _) = both(logits, np.eye(7, dtype=np.float32)[:2], **options)
    integer_loss, _ = theirs("cross_entropy", logits, np.arange(2), **options)
    assert_close(our_loss, integer_loss)
    assert_close(np.float32(their_loss), integer_loss * CLASS_WEIGHTS[:2].mean())


def test_a_mean_over_no_rows_is_zero_rather_than_nan():
    (our_loss, _), (their_loss, _) = both([[1, 2, 3]], [IGNORED])
    assert our_loss == 0
    assert np.isnan(their_loss)


def test_smoothing_leaves_out_absent_classes():
    (our_loss, _), (their_loss, _) = both([[-np.inf, 0, 0]], [1], label_smoothing=0.1)
    assert_close(our_loss, np.log(2))
    assert their_loss == np.inf


def test_an_all_zero_target_is_not_counted_in_the_mean():
    (our_loss, _), (their_loss, _) = both([[1, 2], [1, 2]], np.float32([[0, 1], [0, 0]]))
    assert_close(our_loss, 2 * their_loss)
