"""Plain float64 NumPy versions of the public functions, which every back end is checked against.

Nothing here is shared with the library. Arguments have their public names and must be valid, and
the class axis is the last. A function returns its value and a pullback, which maps a cotangent to
the gradients of the floating-point arguments, by name.
"""

from jaxloss.selfcheck.reference._head import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_probs,
    linear_row_loss,
    linear_statistics,
    linear_top_k,
    project,
)
from jaxloss.selfcheck.reference._losses import (
    cross_entropy,
    distillation_loss,
    log_softmax,
    nll_loss,
    softmax,
)
from jaxloss.selfcheck.reference._scores import Scores, log_probs, row_stats, statistics

__all__ = [
    "Scores",
    "cross_entropy",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_row_loss",
    "linear_statistics",
    "linear_top_k",
    "log_probs",
    "log_softmax",
    "nll_loss",
    "project",
    "row_stats",
    "softmax",
    "statistics",
]
