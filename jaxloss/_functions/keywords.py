"""The keywords of the functions whose result type depends on a flag, for their overloads."""

from typing import TypedDict

from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss._inputs.arguments import Reduction
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss_kernels.head import Strategy


class _Common(TypedDict, total=False):
    ignore_index: ArrayLike | None
    num_classes: ArrayLike | None
    temperature: ArrayLike
    layout: MeshLayout | None
    implementation: Implementation


class _Capped(_Common, total=False):
    softcap: ArrayLike | None


class _Reduced(TypedDict, total=False):
    weights: ArrayLike | None
    reduction: Reduction
    denominator: ArrayLike | None


class _Held(TypedDict, total=False):
    axis: int | tuple[int, ...]
    where: ArrayLike | None


class _Regularized(_Reduced, total=False):
    class_weights: ArrayLike | None
    label_smoothing: ArrayLike
    z_loss: ArrayLike


class _Taught(_Reduced, total=False):
    beta: float
    labels: ArrayLike | None
    label_weight: ArrayLike


class LogProbsKeywords(_Capped, _Held): ...


class CrossEntropyKeywords(LogProbsKeywords, _Regularized): ...


class DistillationKeywords(_Common, _Held, _Taught): ...


class LinearScoreKeywords(_Capped, total=False):
    bias: ArrayLike | None
    transpose_head: bool
    exclude: ArrayLike | None
    dtype: DTypeLike | None
    precision: lax.PrecisionLike
    strategy: Strategy
    chunk_size: int | None


class LinearKeywords(LinearScoreKeywords, _Regularized): ...


class RowLossKeywords(LinearScoreKeywords, _Reduced): ...


class LinearDistillationKeywords(LinearScoreKeywords, _Taught, total=False):
    teacher_bias: ArrayLike | None
    teacher_transpose_head: bool
    teacher_softcap: ArrayLike | None
