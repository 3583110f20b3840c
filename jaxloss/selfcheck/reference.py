"""Plain float64 NumPy versions of the public functions, which every back end is checked against.

Nothing here is shared with the library. Arguments have their public names and must be valid, and
the class axis is the last. A function returns its value and a pullback, which maps a cotangent to
the gradients of the floating-point arguments, by name.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Gradients = dict[str, Array]
Result = tuple[Any, Callable[[Any], Gradients]]

# Absent classes and dropped rows pass through infinities and NaN before they are masked.
_quiet = np.errstate(all="ignore")


def _float(x: Any) -> Array:
    return np.asarray(x).astype(np.float64)


@_quiet
def _times(factor: Any, x: Any) -> Array:
    """A product that is 0 wherever `factor` is, whatever `x` holds."""
    return np.where(factor == 0, 0.0, factor * x)


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0.0)


class _Distribution:
    """The softmax of masked, capped and tempered logits."""

    @_quiet
    def __init__(
        self,
        logits: Any,
        where: Any = None,
        num_classes: int | None = None,
        softcap: Any = None,
        temperature: Any = 1.0,
    ) -> None:
        x = _float(logits)
        self.columns = np.arange(x.shape[-1])
        self.present = (x != -np.inf) & np.asarray(True if where is None else where)
        self.present &= self.columns < (x.shape[-1] if num_classes is None else num_classes)
        x = np.where(self.present, np.where(x == np.inf, np.nan, x), 0.0)

        self.temperature = _float(temperature)
        capped, self.slope, self.by_softcap = x, np.ones_like(x), np.zeros_like(x)
        if softcap is not None:
            ratio = x / _float(softcap)
            capped, self.slope = _float(softcap) * np.tanh(ratio), np.cosh(ratio) ** -2
            self.by_softcap = np.tanh(ratio) - ratio * self.slope
        top = _finite(capped.max(-1, keepdims=True, where=self.present, initial=-np.inf))
        self.z = np.where(self.present, (capped - top) / self.temperature, -np.inf)
        self.peak = (top / self.temperature)[..., 0]

        # The largest term is exactly 1. Leaving it to log1p keeps small losses accurate.
        others = self.present & (self.columns != self.z.argmax(-1, keepdims=True))
        log_sum = np.log1p(np.exp(self.z).sum(-1, where=others, keepdims=True))
        self.logsumexp = self.peak + self.z.max(-1) + log_sum[..., 0]
        log_sum = np.where(np.isnan(x).any(-1, keepdims=True), np.nan, log_sum)
        self.log_p = np.where(self.present, self.z - log_sum, -np.inf)
        self.p = np.exp(self.log_p)
        self.entropy = -_times(self.p, self.log_p).sum(-1)

    def pull(self, d_log_p: Array, d_logsumexp: Any = 0.0) -> Gradients:
        rest = d_log_p.sum(-1, keepdims=True) - d_log_p - np.expand_dims(d_logsumexp, -1)
        # d_log_p - p * sum(d_log_p), with 1 - p taken without cancellation.
        d_z = _times(d_log_p, -np.expm1(self.log_p)) - _times(rest, self.p)
        d_capped = d_z / self.temperature
        by_gaps = _times(d_z, np.where(self.present, self.z, 0.0)).sum()
        return {
            "logits": _times(d_capped, self.slope),
            "softcap": _times(d_capped, self.by_softcap).sum(),
            "temperature": -(by_gaps + _times(d_logsumexp, self.peak).sum()) / self.temperature,
        }


def _reduce(losses: Array, weights: Array, reduction: str, denominator: Any) -> Result:
    weighted = _times(weights, losses)
    divisor = _float(1.0)
    if reduction == "mean":
        divisor = weights.sum() if denominator is None else _float(denominator)
    scale = 1 / divisor if divisor else 0.0
    value = weighted if reduction == "none" else _times(scale, weighted.sum())

    def pull(cotangent: Any) -> Gradients:
        d_weighted = _float(cotangent) * scale
        d_divisor = -_times(d_weighted, value).sum() if reduction == "mean" else _float(0.0)
        d_weights = _times(d_weighted, losses) + (d_divisor if denominator is None else 0.0)
        d_weights = np.where((weights == 0) & ~np.isfinite(losses), 0.0, d_weights)
        return {"losses": d_weighted * weights, "weights": d_weights, "denominator": d_divisor}

    return value, pull


def _targets(labels: Any, width: int, ignore_index: int | None) -> Array:
    """Dense targets, all zero in ignored rows."""
    if not np.issubdtype(np.asarray(labels).dtype, np.integer):
        return _float(labels)
    ids = np.asarray(labels).astype(np.int64)[..., None]
    return _float((ids == np.arange(width)) & (ids != ignore_index))


def softmax(x: Any, where: Any = None) -> Result:
    d = _Distribution(x, where)
    return d.p, lambda cotangent: {
        "x": d.pull(_times(_times(d.present, _float(cotangent)), d.p))["logits"]
    }


def log_softmax(x: Any, where: Any = None) -> Result:
    d = _Distribution(x, where)
    return d.log_p, lambda cotangent: {"x": d.pull(_times(d.present, _float(cotangent)))["logits"]}


@_quiet
def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    weights: Any = 1.0,
    class_weights: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    reduction: str = "mean",
    denominator: Any = None,
    **distribution: Any,
) -> Result:
    d = _Distribution(logits, **distribution)
    smoothing, z_loss, weights = _float(label_smoothing), _float(z_loss), _float(weights)
    targets = _targets(labels, d.columns.size, ignore_index)
    mass = targets.sum(-1, keepdims=True)
    counted = mass[..., 0] != 0
    shares = _times(targets, 1 / mass)
    per_class = np.ones(d.columns.size) if class_weights is None else _float(class_weights)
    label_weights = _float(counted) if class_weights is None else _times(shares, per_class).sum(-1)

    uniform = _times(d.present, 1 / d.present.sum(-1, keepdims=True))
    smoothed = (1 - smoothing) * targets + smoothing * uniform
    losses = -_times(smoothed, d.log_p).sum(-1) + _times(z_loss, d.logsumexp**2)
    value, pull_rows = _reduce(losses, _times(label_weights, weights), reduction, denominator)

    @_quiet
    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses, d_weights = rows["losses"], _times(counted, rows["weights"])
        d_label_weights = _times(weights, d_weights)[..., None]
        d_smoothed = -_times(d_losses[..., None] * d.present, d.log_p)
        by_target = _times(d_label_weights, (per_class - label_weights[..., None]) / mass)
        return d.pull(
            -d_losses[..., None] * smoothed, d_losses * 2 * z_loss * _finite(d.logsumexp)
        ) | {
            "labels": (1 - smoothing) * d_smoothed + by_target,
            "weights": d_weights * label_weights,
            "class_weights": _times(shares, d_label_weights).reshape(-1, d.columns.size).sum(0),
            "label_smoothing": _times(uniform - targets, d_smoothed).sum(),
            "z_loss": _times(d_losses, d.logsumexp**2).sum(),
            "denominator": rows["denominator"],
        }

    return value, pull


@_quiet
def nll_loss(
    log_probs: Any,
    labels: Any,
    *,
    weights: Any = 1.0,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    denominator: Any = None,
) -> Result:
    scores = _float(log_probs)
    targets = _targets(labels, scores.shape[-1], ignore_index)
    counted = targets.any(-1)
    losses = -_times(targets, scores).sum(-1)
    value, pull_rows = _reduce(losses, counted * _float(weights), reduction, denominator)

    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses = rows["losses"][..., None]
        return {
            "log_probs": -d_losses * targets,
            "labels": -_times(d_losses * (scores != -np.inf), scores),
            "weights": counted * rows["weights"],
            "denominator": rows["denominator"],
        }

    return value, pull


def row_stats(
    logits: Any, labels: Any, *, weights: Any = 1.0, ignore_index: int | None = -100, **options: Any
) -> dict[str, Array]:
    """The fields of `RowStats`. Only `valid` and `weight` have a meaning in rows with no label."""
    d = _Distribution(logits, **options)
    targets = _targets(labels, d.columns.size, ignore_index)
    label = targets.argmax(-1, keepdims=True)
    own = np.take_along_axis(d.z, label, -1)
    return {
        "loss": -_times(targets, d.log_p).sum(-1),
        "weight": np.broadcast_to(_float(weights), d.entropy.shape),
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
    d = _Distribution(logits, **distribution)
    stats = row_stats(logits, labels, ignore_index=ignore_index, **distribution)
    names = ("loss", "log_prob", "logsumexp", "entropy")
    targets = _targets(labels, d.columns.size, ignore_index)

    @_quiet
    def pull(cotangents: dict[str, Any]) -> Gradients:
        of = {name: (stats["valid"] * _float(cotangents.get(name, 0)))[..., None] for name in names}
        d_log_p = of["log_prob"] * (d.columns == targets.argmax(-1, keepdims=True))
        d_log_p -= of["loss"] * targets + _times(of["entropy"], _times(d.p, d.log_p))
        by_target = -_times(of["loss"] * d.present, d.log_p)
        return d.pull(d_log_p, of["logsumexp"][..., 0]) | {"labels": by_target}

    return {name: _times(stats["valid"], stats[name]) for name in names}, pull


def log_probs(
    logits: Any,
    labels: Any,
    *,
    return_entropy: bool = False,
    ignore_index: int | None = -100,
    **distribution: Any,
) -> Result:
    d = _Distribution(logits, **distribution)
    targets = _targets(labels, d.columns.size, ignore_index)
    counted = targets.sum(-1)
    log_prob, entropy = _times(targets, d.log_p).sum(-1), _times(counted, d.entropy)

    def pull(cotangent: Any) -> Gradients:
        d_log_prob, d_entropy = map(_float, cotangent if return_entropy else (cotangent, 0.0))
        by_entropy = _times((counted * d_entropy)[..., None], -_times(d.p, d.log_p))
        return d.pull(d_log_prob[..., None] * targets + by_entropy)

    return ((log_prob, entropy) if return_entropy else log_prob), pull


@_quiet
def distillation_loss(
    logits: Any,
    teacher_logits: Any,
    *,
    beta: float = 0.0,
    softcap: Any = None,
    teacher_softcap: Any = None,
    weights: Any = 1.0,
    reduction: str = "mean",
    denominator: Any = None,
    **distribution: Any,
) -> Result:
    """The teacher gets no gradient, but that of `temperature` counts its effect on both sides."""
    s = _Distribution(logits, softcap=softcap, **distribution)
    t = _Distribution(teacher_logits, softcap=teacher_softcap, **distribution)
    if beta == 0:
        terms = _times(t.p, t.log_p - s.log_p)
        by_student, by_teacher = -t.p, terms + t.p
    elif beta == 1:
        terms = _times(s.p, s.log_p - t.log_p)
        by_student, by_teacher = terms + s.p, -s.p
    else:
        log_m = np.logaddexp(np.log(beta) + t.log_p, np.log1p(-beta) + s.log_p)
        by_student = (1 - beta) * _times(s.p, s.log_p - log_m)
        by_teacher = beta * _times(t.p, t.log_p - log_m)
        terms = by_student + by_teacher
    weights = np.broadcast_to(_float(weights), s.entropy.shape)
    value, pull_rows = _reduce(terms.sum(-1), weights, reduction, denominator)

    @_quiet
    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses = rows.pop("losses")[..., None]
        student = s.pull(_times(d_losses, by_student))
        teacher = t.pull(_times(d_losses, by_teacher))
        return rows | student | {"temperature": student["temperature"] + teacher["temperature"]}

    return value, pull


@_quiet
def project(hidden: Any, head: Any, bias: Any = None, transpose_head: bool = False) -> Result:
    """The logits of a head."""
    hidden, matrix = _float(hidden), _float(head).T if transpose_head else _float(head)

    def pull(d_logits: Array) -> Gradients:
        d_flat = d_logits.reshape(-1, matrix.shape[1])
        # Rows and columns without a gradient take no part, even if they hold NaN.
        rows = _times(d_flat.any(1, keepdims=True), hidden.reshape(-1, matrix.shape[0]))
        d_matrix = rows.T @ d_flat
        return {
            "hidden": d_logits @ _times(d_flat.any(0), matrix).T,
            "head": d_matrix.T if transpose_head else d_matrix,
            "bias": d_flat.sum(0),
        }

    return hidden @ matrix + (0.0 if bias is None else _float(bias)), pull


def _fused(function: Callable[..., Result]) -> Callable[..., Result]:
    def fused(hidden: Any, head: Any, *args: Any, **options: Any) -> Result:
        bias, transpose_head = options.pop("bias", None), options.pop("transpose_head", False)
        logits, pull_head = project(hidden, head, bias, transpose_head)
        value, pull_logits = function(logits, *args, **options)

        def pull(cotangent: Any) -> Gradients:
            gradients = pull_logits(cotangent)
            return pull_head(gradients.pop("logits")) | gradients

        return value, pull

    return fused


linear_cross_entropy = _fused(cross_entropy)
linear_log_probs = _fused(log_probs)
linear_statistics = _fused(statistics)


@_fused
def linear_distillation_loss(
    logits: Array,
    teacher_hidden: Any,
    teacher_head: Any,
    *,
    teacher_bias: Any = None,
    teacher_transpose_head: bool = False,
    **options: Any,
) -> Result:
    teacher_logits, _ = project(teacher_hidden, teacher_head, teacher_bias, teacher_transpose_head)
    return distillation_loss(logits, teacher_logits, **options)
