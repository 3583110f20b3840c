"""The softmaxes and the losses of held logits."""

from typing import Any

import numpy as np

from jaxloss.selfcheck.reference._rows import (
    Distribution,
    Gradients,
    Result,
    as_option,
    dense,
    finite,
    float64,
    quiet,
    reduced,
    times,
)


def softmax(x: Any, where: Any = None) -> Result:
    d = Distribution(x, where)
    return d.p, lambda cotangent: {
        "x": d.pull(times(times(d.present, float64(cotangent)), d.p))["logits"]
    }


def log_softmax(x: Any, where: Any = None) -> Result:
    d = Distribution(x, where)
    return d.log_p, lambda cotangent: {"x": d.pull(times(d.present, float64(cotangent)))["logits"]}


@quiet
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
    d = Distribution(logits, **distribution)
    smoothing, z_loss, weights = float64(label_smoothing), float64(z_loss), float64(weights)
    targets = dense(labels, d.columns.size, ignore_index)
    mass = targets.sum(-1, keepdims=True)
    counted = mass[..., 0] != 0
    shares = times(targets, 1 / mass)
    per_class = np.ones(d.columns.size) if class_weights is None else float64(class_weights)
    label_weights = float64(counted) if class_weights is None else times(shares, per_class).sum(-1)

    uniform = times(d.present, 1 / d.present.sum(-1, keepdims=True))
    kept = 1 - smoothing[..., None]
    smoothed = kept * targets + smoothing[..., None] * uniform
    losses = -times(smoothed, d.log_p).sum(-1) + times(z_loss, d.logsumexp**2)
    value, pull_rows = reduced(losses, times(label_weights, weights), reduction, denominator)

    @quiet
    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses, d_weights = rows["losses"], times(counted, rows["weights"])
        d_label_weights = times(weights, d_weights)[..., None]
        d_smoothed = -times(d_losses[..., None] * d.present, d.log_p)
        by_target = times(d_label_weights, (per_class - label_weights[..., None]) / mass)
        return d.pull(
            -times(d_losses[..., None], smoothed), times(d_losses, 2 * z_loss * finite(d.logsumexp))
        ) | {
            "labels": times(d_smoothed, kept) + by_target,
            "weights": d_weights * label_weights,
            "class_weights": times(shares, d_label_weights).reshape(-1, d.columns.size).sum(0),
            "label_smoothing": as_option(times(d_smoothed, uniform - targets).sum(-1), smoothing),
            "z_loss": as_option(times(d_losses, d.logsumexp**2), z_loss),
            "denominator": rows["denominator"],
        }

    return value, pull


@quiet
def nll_loss(
    log_probs: Any,
    labels: Any,
    *,
    weights: Any = 1.0,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    denominator: Any = None,
) -> Result:
    scores = float64(log_probs)
    targets = dense(labels, scores.shape[-1], ignore_index)
    counted = targets.any(-1)
    losses = -times(targets, scores).sum(-1)
    value, pull_rows = reduced(losses, counted * float64(weights), reduction, denominator)

    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses = rows["losses"][..., None]
        return {
            "log_probs": -d_losses * targets,
            "labels": -times(d_losses * (scores != -np.inf), scores),
            "weights": counted * rows["weights"],
            "denominator": rows["denominator"],
        }

    return value, pull


@quiet
def distillation_loss(
    logits: Any,
    teacher_logits: Any,
    *,
    beta: float = 0.0,
    labels: Any = None,
    label_weight: Any = 1.0,
    ignore_index: int | None = -100,
    temperature: Any = 1.0,
    softcap: Any = None,
    teacher_softcap: Any = None,
    weights: Any = 1.0,
    reduction: str = "mean",
    denominator: Any = None,
    **distribution: Any,
) -> Result:
    """The teacher gets no gradient, but that of `temperature` counts its effect on both sides."""
    s = Distribution(logits, softcap=softcap, temperature=temperature, **distribution)
    # Where the widths differ, the columns that are cut or added lie past `num_classes`.
    teacher_logits = np.take(teacher_logits, s.columns, -1, mode="clip")
    t = Distribution(
        teacher_logits, softcap=teacher_softcap, temperature=temperature, **distribution
    )
    if beta == 0:
        terms = times(t.p, t.log_p - s.log_p)
        by_student, by_teacher = -t.p, terms + t.p
    elif beta == 1:
        terms = times(s.p, s.log_p - t.log_p)
        by_student, by_teacher = terms + s.p, -s.p
    else:
        log_m = np.logaddexp(np.log(beta) + t.log_p, np.log1p(-beta) + s.log_p)
        by_student = (1 - beta) * times(s.p, s.log_p - log_m)
        by_teacher = beta * times(t.p, t.log_p - log_m)
        terms = by_student + by_teacher
    untempered, targets, counted = s, np.zeros_like(s.p), np.ones_like(s.entropy)
    if labels is not None:
        untempered = Distribution(logits, softcap=softcap, **distribution)
        targets = dense(labels, s.columns.size, ignore_index)
        counted = targets.sum(-1)
    label_weight, label_losses = float64(label_weight), -times(targets, untempered.log_p).sum(-1)
    losses = terms.sum(-1) + times(label_weight, label_losses)
    value, pull_rows = reduced(losses, times(counted, float64(weights)), reduction, denominator)

    @quiet
    def pull(cotangent: Any) -> Gradients:
        rows = pull_rows(cotangent)
        d_losses = rows.pop("losses")[..., None]
        student = s.pull(times(d_losses, by_student))
        teacher = t.pull(times(d_losses, by_teacher))
        labelled = untempered.pull(-times(d_losses * targets, label_weight[..., None]))
        return {
            "logits": student["logits"] + labelled["logits"],
            "softcap": student["softcap"] + labelled["softcap"],
            "temperature": student["temperature"] + teacher["temperature"],
            "label_weight": as_option(times(d_losses[..., 0], label_losses), label_weight),
            "weights": times(counted, rows["weights"]),
            "denominator": rows["denominator"],
        }

    return value, pull
