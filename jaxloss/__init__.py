"""Exact, fast and memory-light softmax and cross-entropy for JAX."""

from jaxloss._functions.clip import clip_gradient
from jaxloss._functions.cross_entropy import cross_entropy
from jaxloss._functions.distillation import distillation_loss, linear_distillation_loss
from jaxloss._functions.linear import linear_cross_entropy
from jaxloss._functions.log_probs import linear_log_probs, log_probs
from jaxloss._functions.nll import nll_loss
from jaxloss._functions.optax_names import (
    safe_softmax_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from jaxloss._functions.parallelize import parallelize
from jaxloss._functions.row_loss import linear_row_loss
from jaxloss._functions.softmax import log_softmax, softmax
from jaxloss._functions.top_k import linear_top_k
from jaxloss._inputs.arguments import Reduction
from jaxloss._layout import MeshLayout
from jaxloss._metrics import Metrics
from jaxloss._run.backends import Implementation
from jaxloss._stats import RowScores, RowStats
from jaxloss_kernels.head import Strategy

__all__ = [
    "Implementation",
    "MeshLayout",
    "Metrics",
    "Reduction",
    "RowScores",
    "RowStats",
    "Strategy",
    "clip_gradient",
    "cross_entropy",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_row_loss",
    "linear_top_k",
    "log_probs",
    "log_softmax",
    "nll_loss",
    "parallelize",
    "safe_softmax_cross_entropy",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]
