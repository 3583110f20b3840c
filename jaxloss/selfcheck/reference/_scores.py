"""What is read off a row: statistics, log-probabilities, the top k, and a loss of those."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxloss.selfcheck.reference._rows import (
    Array,
    Distribution,
    Gradients,
    Result,
    dense,
    float64,
    quiet,
    reduced,
    times,
)


class Scores(NamedTuple):
    """The fields of `RowScores`, for all rows at once."""

    log_prob: Any
    logsumexp: Any
    entropy: Any


def row_stats(
    logits: Any, labels: Any, *, weights: Any = 1.0, ignore_index: int | None = -100, **options: Any
) -> dict[str, Array]:
    """The fields of `RowStats`. Only `valid` and `weight` have a meaning in rows with no label."""
    d = Distribution(logits, **options)
    targets = dense(labels, d.columns.size, ignore_index)
    label = targets.argmax(-1, keepdims=True)
    own = np.take_along_axis(d.z, label, -1)
    return {
        "loss": -times(targets, d.log_p).sum(-1),
        "weight": np.broadcast_to(float64(weights), d.entropy.shape),
        "log_prob": np.take_along_axis(d.log_p, label, -1)[..., 0],
        "logsumexp": d.logsumexp,
        "entropy": d.entropy,
        "prediction": d.z.argmax(-1),
        "rank": ((d.z > own) | ((d.z == own) & (d.columns < label))).sum(-1),
        "valid": np.asarray(targets.any(-1)),
    }


def statistics(
    logits: Any, labels: Any, *, ignore_index: int | None = -100, **distribution: Any
) -> Result:
    """The fields of `RowStats` that depend smoothly on the logits, with 0 in rows with no label."""
    d = Distribution(logits, **distribution)
    stats = row_stats(logits, labels, ignore_index=ignore_index, **distribution)
    names = ("loss", "log_prob", "logsumexp", "entropy")
    targets = dense(labels, d.columns.size, ignore_index)

    @quiet
    def pull(cotangents: dict[str, Any]) -> Gradients:
        of = {
            name: (stats["valid"] * float64(cotangents.get(name, 0)))[..., None] for name in names
        }
        d_log_p = of["log_prob"] * (d.columns == targets.argmax(-1, keepdims=True))
        d_log_p -= of["loss"] * targets + times(of["entropy"], times(d.p, d.log_p))
        by_target = -times(of["loss"] * d.present, d.log_p)
        return d.pull(d_log_p, of["logsumexp"][..., 0]) | {"labels": by_target}

    return {name: times(stats["valid"], stats[name]) for name in names}, pull


def _scores(
    logits: Any, labels: Any, ignore_index: int | None = -100, **distribution: Any
) -> tuple[Scores, Array, Callable[[Scores], Gradients]]:
    """The scores, which are 0 where ignored, the rows that count, and the pullback."""
    d = Distribution(logits, **distribution)
    several = np.ndim(labels) > d.entropy.ndim
    ids = np.asarray(labels, np.int64) if several else np.asarray(labels, np.int64)[..., None]
    read = (ids != ignore_index) & (ids >= 0) & (ids < d.columns.size)
    ids, counted = np.where(read, ids, 0), read.any(-1)
    log_prob = times(read, np.take_along_axis(d.log_p, ids, -1)).reshape(np.shape(labels))

    def pull(of: Scores) -> Gradients:
        d_log_p = -times(times(counted, of.entropy)[..., None], times(d.p, d.log_p))
        rows = np.indices(ids.shape, sparse=True)[:-1]
        of_ids = of.log_prob if several else np.expand_dims(of.log_prob, -1)
        np.add.at(d_log_p, (*rows, ids), times(read, of_ids))
        return d.pull(d_log_p, times(counted, of.logsumexp))

    return Scores(log_prob, times(counted, d.logsumexp), times(counted, d.entropy)), counted, pull


def log_probs(logits: Any, labels: Any, *, return_entropy: bool = False, **options: Any) -> Result:
    scores, _, pull_scores = _scores(logits, labels, **options)

    def pull(cotangent: Any) -> Gradients:
        d_log_prob, d_entropy = map(float64, cotangent if return_entropy else (cotangent, 0.0))
        return pull_scores(Scores(d_log_prob, 0.0, d_entropy))

    return ((scores.log_prob, scores.entropy) if return_entropy else scores.log_prob), pull


def top_k(logits: Any, k: int, **distribution: Any) -> Result:
    """The pullback takes a cotangent of the log-probabilities alone."""
    d = Distribution(logits, **distribution)
    ids = np.argsort(-d.z, -1, kind="stable")[..., :k]

    def pull(cotangent: Any) -> Gradients:
        d_log_p = np.zeros_like(d.p)
        np.put_along_axis(d_log_p, ids, float64(cotangent), -1)
        return d.pull(times(d.present, d_log_p))

    return (np.take_along_axis(d.log_p, ids, -1), ids), pull


@quiet
def row_loss(
    logits: Any,
    labels: Any,
    data: Any = 0.0,
    *,
    function: Callable[[Scores, Any], Array],
    derivative: Callable[[Scores, Any], tuple[Scores, Any]],
    weights: Any = 1.0,
    reduction: str = "mean",
    denominator: Any = None,
    **options: Any,
) -> Result:
    """`function` takes all rows at once, and `data` is one number for each.

    `derivative` takes the same, and gives each row's slopes in its scores and in its `data`.
    """
    scores, counted, pull_scores = _scores(logits, labels, **options)
    losses = times(counted, function(scores, float64(data)))
    value, pull_rows = reduced(losses, times(counted, float64(weights)), reduction, denominator)

    @quiet
    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses = rows["losses"]
        slopes, by_data = derivative(scores, float64(data))
        per_label = d_losses[..., None] if scores.log_prob.ndim > d_losses.ndim else d_losses
        return pull_scores(Scores(*map(times, (per_label, d_losses, d_losses), slopes))) | {
            "data": times(d_losses, by_data),
            "weights": times(counted, rows["weights"]),
            "denominator": rows["denominator"],
        }

    return value, pull
