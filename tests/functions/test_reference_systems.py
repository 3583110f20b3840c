"""The softmax-loss layers of five C++ frameworks, each as its formulas and as a jaxloss call."""

import jax
import numpy as np
import pytest
from helpers import assert_close, class_ids, dense_targets, normal, uniform

import jaxloss
from jaxloss import Metrics

pytestmark = pytest.mark.smoke

N, CLASSES, SCALE = 24, 6, 3.0
X, T = normal(0, (N, CLASSES), scale=2.0), class_ids(1, N, CLASSES)
ONE_HOT = np.eye(CLASSES, dtype=np.float32)[T]
P = np.exp(np.float64(X)) / np.exp(np.float64(X)).sum(1, keepdims=True)
P_LABEL = P[np.arange(N), T]


def in_top(k):
    return (np.argsort(-P)[:, :k] == T[:, None]).any(1)


def test_roc_trains_on_one_split_and_scores_all_in_the_same_pass():
    split = np.arange(N) % 4  # train, validation, test, none
    train = split == 0

    def loss(x):
        return jaxloss.cross_entropy(x, ONE_HOT, weights=train, reduction="sum", return_stats=True)

    gradient, stats = jax.jit(jax.grad(loss, has_aux=True))(X)
    figures = Metrics.from_stats(stats, groups=split, num_groups=3, weighted=False).compute()

    assert_close(gradient, (P - ONE_HOT) * train[:, None])
    np.testing.assert_array_equal(figures["count"], [N // 4] * 3)
    np.testing.assert_allclose(
        figures["accuracy"], [in_top(1)[split == s].mean() for s in range(3)]
    )
    missing = figures["count"][0] * (1 - figures["label_probability"][0])
    assert_close(np.float32(missing), (1 - P_LABEL[train]).sum())


@pytest.mark.parametrize(
    ("options", "divisor"),
    [
        ({"denominator": N}, N),
        ({}, (T != 2).sum()),
        ({"denominator": 4}, 4),
        ({"reduction": "sum"}, 1),
    ],
    ids=["all rows", "valid rows", "batch size", "none"],
)
def test_gxm_normalises_in_four_ways(options, divisor):
    def loss(x):
        images = x.reshape(4, -1, CLASSES).swapaxes(1, 2)
        return SCALE * jaxloss.cross_entropy(
            images, T.reshape(4, -1), axis=1, ignore_index=2, **options
        )

    value, gradient = jax.jit(jax.value_and_grad(loss))(X)
    assert_close(value, -SCALE * np.log(P_LABEL[T != 2]).sum() / divisor)
    assert_close(gradient, SCALE * (P - ONE_HOT) * (T != 2)[:, None] / divisor)


def test_singa_keeps_a_running_average_of_loss_and_top_k_accuracy():
    total = Metrics.empty()
    for x, t in zip(np.split(X, 3), np.split(T, 3), strict=True):
        _, stats = jaxloss.cross_entropy(x, t, return_stats=True)
        total = total.merge(Metrics.from_stats(stats, top_k=2))

    assert_close(jaxloss.softmax(X), P)
    assert_close(np.float32(total.compute()["loss"]), -np.log(P_LABEL).mean())
    assert_close(np.float32(total.compute()["top_k_accuracy"]), in_top(2).mean())


def test_lbann_has_separate_log_softmax_and_cross_entropy_layers():
    y, dy = dense_targets(2, X.shape), normal(3, X.shape)
    out, pull = jax.vjp(jaxloss.log_softmax, X)
    d_out, d_y = jax.grad(jaxloss.nll_loss, (0, 1))(out, y, reduction="sum")

    assert_close(out, np.log(P))
    assert_close(pull(dy)[0], dy - P * dy.sum(1, keepdims=True))
    assert_close(d_out, -y)
    assert_close(d_y, -np.log(P))


def test_xenolith_weights_rows_divides_by_all_of_them_and_clips():
    y, w, bound = dense_targets(2, X.shape), uniform(3, N), 0.03
    y /= y.sum(1, keepdims=True)
    y[::5] = 0

    def loss(x):
        x = jaxloss.clip_gradient(x, bound)
        value, stats = jaxloss.cross_entropy(x, y, weights=w, denominator=N, return_stats=True)
        return SCALE * value, stats

    (value, stats), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(X)
    row_losses = -(y * np.log(P)).sum(1)
    unclipped = SCALE * (w * y.sum(1))[:, None] * (P - y) / N
    assert np.abs(unclipped).max() > bound
    assert_close(stats.loss, row_losses)
    assert_close(value, SCALE * (w * row_losses).sum() / N)
    assert_close(gradient, np.clip(unclipped, -bound, bound))
