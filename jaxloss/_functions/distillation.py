"""Divergences between a student's softmax and a teacher's."""

from numbers import Real
from typing import Any, Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss._functions.cross_entropy import objective_for
from jaxloss._functions.head import head_source
from jaxloss._functions.keywords import DistillationKeywords, LinearDistillationKeywords
from jaxloss._inputs import checks as check
from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._inputs.labels import add_class_ids, add_excluded
from jaxloss._inputs.widths import allow_width
from jaxloss._layout import MeshLayout
from jaxloss._layout.padding import at_width
from jaxloss._run.backends import Implementation
from jaxloss._run.loss import LossCall
from jaxloss._stats import RowStats
from jaxloss_kernels.arithmetic.divergence import Divergence
from jaxloss_kernels.arithmetic.supervised import Supervised
from jaxloss_kernels.head import Strategy
from jaxloss_kernels.source import Logits


@overload
def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[DistillationKeywords],
) -> Array: ...
@overload
def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    return_stats: Literal[True],
    **options: Unpack[DistillationKeywords],
) -> tuple[Array, RowStats]: ...
@overload
def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    return_stats: bool,
    **options: Unpack[DistillationKeywords],
) -> Array | tuple[Array, RowStats]: ...
def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    beta: float = 0.0,
    labels: ArrayLike | None = None,
    label_weight: ArrayLike = 1.0,
    ignore_index: ArrayLike | None = -100,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_classes: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, RowStats]:
    """How far the student's softmax is from the teacher's, which gets no gradient.

        beta = 0:  row loss = KL(teacher ‖ student)
        beta = 1:  row loss = KL(student ‖ teacher)
        between:   row loss = beta * KL(teacher ‖ m) + (1 - beta) * KL(student ‖ m),
                   where m = beta * teacher + (1 - beta) * student
        with labels, plus label_weight * -log_softmax(logits)[label]

    >>> print(f"{jaxloss.distillation_loss(jnp.zeros(2), jnp.array([0.0, -jnp.inf])):.6f}")
    0.693147

    Args:
        logits: The student's, `[..., V]`.
        teacher_logits: `[..., V]`. With `num_classes` it may be padded to another width.
        beta: Static, from 0 to 1.
        labels: Integer class ids, `[...]`. A row with an ignored one is dropped from both terms.
        label_weight: Multiplies the student's cross-entropy, which is taken at temperature 1.
        temperature: Divides both sets of logits in the divergence, which is not rescaled.
        return_stats: Whether to return `(loss, RowStats)`, of the student against the labels.
        ignore_index, axis, where, weights, num_classes, reduction, denominator, layout,
            implementation: As in `cross_entropy`. Masks act on both sets of logits.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`. Float64 input gives float64.
    """
    given = Arguments.held("logits", logits, axis, where, layout)
    teacher = check.floating("teacher_logits", teacher_logits)
    given.add(num_classes, temperature=temperature)
    if len(given.axes) == 1 and teacher.ndim == len(given.shape):
        (axis,) = given.axes
        allow_width(given, num_classes, "teacher_logits", teacher.shape[axis])
        if teacher.shape[axis] != given.width:
            teacher = at_width(jnp.asarray(teacher), axis, given.width)
    given.put("teacher", check.shaped("teacher_logits", teacher, given.shape, "that of logits"))
    given.weigh(reduction, denominator, weights=weights)
    objective = _objective(given, beta, labels, label_weight, ignore_index, return_stats)
    return LossCall(given.axes, layout, implementation, objective, Logits(), reduction).run(
        given.finished()
    )


@overload
def linear_distillation_loss(
    hidden: ArrayLike,
    head: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_head: ArrayLike,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[LinearDistillationKeywords],
) -> Array: ...
@overload
def linear_distillation_loss(
    hidden: ArrayLike,
    head: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_head: ArrayLike,
    *,
    return_stats: Literal[True],
    **options: Unpack[LinearDistillationKeywords],
) -> tuple[Array, RowStats]: ...
@overload
def linear_distillation_loss(
    hidden: ArrayLike,
    head: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_head: ArrayLike,
    *,
    return_stats: bool,
    **options: Unpack[LinearDistillationKeywords],
) -> Array | tuple[Array, RowStats]: ...
def linear_distillation_loss(
    hidden: ArrayLike,
    head: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_head: ArrayLike,
    *,
    beta: float = 0.0,
    labels: ArrayLike | None = None,
    label_weight: ArrayLike = 1.0,
    ignore_index: ArrayLike | None = -100,
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    exclude: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    chunk_size: int | None = None,
    softcap: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    teacher_transpose_head: bool = False,
    teacher_softcap: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_classes: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, RowStats]:
    """`distillation_loss` of two output projections, with neither's logits ever whole.

        row loss = KL(softmax(teacher_hidden @ teacher_head) ‖ softmax(hidden @ head))

    >>> student = jnp.ones((3, 4)), jnp.ones((4, 9))
    >>> teacher = jnp.ones((3, 6)), jnp.ones((6, 9))
    >>> print(jaxloss.linear_distillation_loss(*student, *teacher))
    0.0

    Args:
        hidden, head, bias: The student's: `[..., H]`, `[H, V]` and `[V]`.
        teacher_hidden, teacher_head, teacher_bias: `[..., G]`, `[G, V]` and `[V]`, for any `G`.
            With `num_classes`, the teacher may be padded to another width than `V`.
        transpose_head, teacher_transpose_head: Whether that head has its classes first.
        softcap, teacher_softcap: With `c` here, that model's logits become `c * tanh(logits / c)`.
        beta, labels, label_weight, temperature, return_stats: As in `distillation_loss`.
        ignore_index, exclude, dtype, precision, strategy, chunk_size, weights, num_classes,
            reduction, denominator, layout, implementation: As in `linear_cross_entropy`, for both
            models.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`. Float64 input gives float64.
    """
    given = Arguments.projected(hidden, head, bias, transpose_head, layout)
    teacher = Arguments.projected(
        teacher_hidden, teacher_head, teacher_bias, teacher_transpose_head, layout, "teacher_"
    )
    if teacher.rows != given.rows:
        raise ValueError(
            f"teacher_hidden must have the rows {given.rows} of hidden, got {teacher.rows}"
        )
    given.add(
        num_classes, softcap=softcap, teacher_softcap=teacher_softcap, temperature=temperature
    )
    allow_width(given, num_classes, "teacher_head", teacher.width)
    given.inputs |= teacher.inputs
    given.weigh(reduction, denominator, weights=weights)
    transposed = {"head": transpose_head, "teacher_head": teacher_transpose_head}
    source = head_source(given, dtype, precision, strategy, chunk_size, **transposed)
    objective = _objective(given, beta, labels, label_weight, ignore_index, return_stats)
    add_excluded(given, exclude)
    return LossCall((), layout, implementation, objective, source, reduction).run(given.finished())


def _objective(
    given: Arguments, beta: Any, labels: Any, label_weight: Any, ignore_index: Any, stats: bool
) -> Divergence | Supervised:
    given.add(label_weight=label_weight)
    if labels is not None:
        add_class_ids(given, labels, ignore_index)
        return Supervised(_divergence(beta), objective_for(given, stats).statistics)
    if stats or "label_weight" in given.inputs:
        raise ValueError(f"{'return_stats' if stats else 'label_weight'} needs labels, got none")
    return _divergence(beta)


def _divergence(beta: Any) -> Divergence:
    if not isinstance(beta, Real):
        raise TypeError(f"beta must be a static Python number, got {beta!r}")
    if not 0 <= float(beta) <= 1:
        raise ValueError(f"beta must be between 0 and 1, got {beta}")
    return Divergence(float(beta))
