"""The same functions of the logits `hidden @ head + bias`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxloss.selfcheck.reference._losses import cross_entropy, distillation_loss
from jaxloss.selfcheck.reference._rows import (
    Array,
    Gradients,
    Result,
    float64,
    quiet,
    times,
)
from jaxloss.selfcheck.reference._scores import Scores, log_probs, row_loss, statistics, top_k


@quiet
def project(
    hidden: Any, head: Any, bias: Any = None, transpose_head: bool = False, dtype: Any = None
) -> Result:
    """The logits of a head. Gradients pass through the operands' rounding to `dtype` unchanged."""
    hidden, head = np.asarray(hidden, dtype), np.asarray(head, dtype)
    hidden, matrix = float64(hidden), float64(head).T if transpose_head else float64(head)

    def pull(d_logits: Array) -> Gradients:
        d_flat = d_logits.reshape(-1, matrix.shape[1])
        # Rows and columns without a gradient take no part, even if they hold NaN.
        rows = times(d_flat.any(1, keepdims=True), hidden.reshape(-1, matrix.shape[0]))
        d_matrix = rows.T @ d_flat
        return {
            "hidden": d_logits @ times(d_flat.any(0), matrix).T,
            "head": d_matrix.T if transpose_head else d_matrix,
            "bias": d_flat.sum(0),
        }

    return hidden @ matrix + (0.0 if bias is None else float64(bias)), pull


def _fused(function: Callable[..., Result]) -> Callable[..., Result]:
    def fused(hidden: Any, head: Any, *args: Any, **options: Any) -> Result:
        bias, transpose_head = options.pop("bias", None), options.pop("transpose_head", False)
        logits, pull_head = project(hidden, head, bias, transpose_head, options.pop("dtype", None))
        value, pull_logits = function(logits, *args, **options)

        def pull(cotangent: Any) -> Gradients:
            gradients = pull_logits(cotangent)
            return pull_head(gradients.pop("logits")) | gradients

        return value, pull

    return fused


linear_cross_entropy = _fused(cross_entropy)
linear_log_probs = _fused(log_probs)
linear_statistics = _fused(statistics)
linear_top_k = _fused(top_k)


def linear_row_loss(
    function: Callable[[Scores, Any], Array], hidden: Any, head: Any, *args: Any, **options: Any
) -> Result:
    return _fused(row_loss)(hidden, head, *args, function=function, **options)


def linear_distillation_loss(
    hidden: Any,
    head: Any,
    teacher_hidden: Any,
    teacher_head: Any,
    *,
    teacher_bias: Any = None,
    teacher_transpose_head: bool = False,
    **options: Any,
) -> Result:
    teacher = teacher_hidden, teacher_head, teacher_bias, teacher_transpose_head
    teacher_logits, _ = project(*teacher, options.get("dtype"))
    return _fused(distillation_loss)(hidden, head, teacher_logits, **options)
