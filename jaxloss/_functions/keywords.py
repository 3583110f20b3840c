"""The keywords of the functions whose result type depends on a flag, for their overloads."""

from typing import TypedDict

from jax import lax
from jax.typing import ArrayLike

from jaxloss._inputs.arguments import Reduction
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss_kernels.head import Strategy


class _Scoring(TypedDict, total=False):
    ignore_index: ArrayLike | None
    num_classes: ArrayLike | None
    softcap: ArrayLike | None
    temperature: ArrayLike
    layout: MeshLayout | None
    implementation: Implementation


class _Loss(_Scoring, total=False):
    weights: ArrayLike | None
    class_weights: ArrayLike | None
    label_smoothing: ArrayLike
    z_loss: ArrayLike
    reduction: Reduction
    denominator: ArrayLike | None


class CrossEntropyKeywords(_Loss, total=False):
    axis: int | tuple[int, ...]
    where: ArrayLike | None


class LogProbsKeywords(_Scoring, total=False):
    bias: ArrayLike | None
    transpose_head: bool
    precision: lax.PrecisionLike


class LinearKeywords(_Loss, LogProbsKeywords, total=False):
    strategy: Strategy
