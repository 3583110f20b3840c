"""Exact, fast and memory-light softmax and cross-entropy for JAX."""

from jaxloss._clip import clip_gradient
from jaxloss._cross_entropy import cross_entropy
from jaxloss._distillation import distillation_loss, linear_distillation_loss
from jaxloss._layout import MeshLayout
from jaxloss._linear import linear_cross_entropy, linear_log_probs
from jaxloss._metrics import Metrics
from jaxloss._nll import nll_loss
from jaxloss._optax_names import (
    safe_softmax_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from jaxloss._parallelize import parallelize
from jaxloss._softmax import log_softmax, softmax
from jaxloss._stats import RowStats

__all__ = [
    "MeshLayout",
    "Metrics",
    "RowStats",
    "clip_gradient",
    "cross_entropy",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "log_softmax",
    "nll_loss",
    "parallelize",
    "safe_softmax_cross_entropy",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]
