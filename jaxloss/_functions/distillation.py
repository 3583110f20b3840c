"""Divergences between a student's softmax and a teacher's."""

from numbers import Real
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxloss._functions.linear import head_source
from jaxloss._inputs import checks as check
from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.loss import LossCall
from jaxloss_kernels.arithmetic.divergence import Divergence
from jaxloss_kernels.head import Strategy
from jaxloss_kernels.source import Logits


def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    beta: float = 0.0,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_classes: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array:
    """How far the student's softmax is from the teacher's, which gets no gradient.

        beta = 0:  row loss = KL(teacher ‖ student)
        beta = 1:  row loss = KL(student ‖ teacher)
        between:   row loss = beta * KL(teacher ‖ m) + (1 - beta) * KL(student ‖ m),
                   where m = beta * teacher + (1 - beta) * student

    >>> print(f"{jaxloss.distillation_loss(jnp.zeros(2), jnp.array([0.0, -jnp.inf])):.6f}")
    0.693147

    Args:
        logits: The student's, `[..., V]`.
        teacher_logits: `[..., V]`.
        beta: Static, from 0 to 1.
        temperature: Divides both sets of logits. The loss is not rescaled.
        axis, where, weights, num_classes, reduction, denominator, layout, implementation: As in
            `cross_entropy`. Masks act on both sets of logits.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`. Float64 input gives float64.
    """
    given = Arguments.held("logits", logits, axis, where, layout)
    teacher = check.floating("teacher_logits", teacher_logits)
    given.put("teacher", check.shaped("teacher_logits", teacher, given.shape, "that of logits"))
    given.add(num_classes, temperature=temperature)
    given.weigh(reduction, denominator, weights=weights)
    call = LossCall(given.axes, layout, implementation, _divergence(beta), Logits(), reduction)
    return call.run(given.inputs)


def linear_distillation_loss(
    hidden: ArrayLike,
    head: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_head: ArrayLike,
    *,
    beta: float = 0.0,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    softcap: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    teacher_transpose_head: bool = False,
    teacher_softcap: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_classes: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array:
    """`distillation_loss` of two output projections, with neither's logits ever whole.

        row loss = KL(softmax(teacher_hidden @ teacher_head) ‖ softmax(hidden @ head))

    >>> student = jnp.ones((3, 4)), jnp.ones((4, 9))
    >>> teacher = jnp.ones((3, 6)), jnp.ones((6, 9))
    >>> print(jaxloss.linear_distillation_loss(*student, *teacher))
    0.0

    Args:
        hidden, head, bias: The student's: `[..., H]`, `[H, V]` and `[V]`.
        teacher_hidden, teacher_head, teacher_bias: `[..., G]`, `[G, V]` and `[V]`, for any `G`.
        transpose_head, teacher_transpose_head: Whether that head has its classes first.
        softcap, teacher_softcap: With `c` here, that model's logits become `c * tanh(logits / c)`.
        beta, temperature: As in `distillation_loss`.
        precision, strategy, weights, num_classes, reduction, denominator, layout, implementation:
            As in `linear_cross_entropy`.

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
    if teacher.width != given.width:
        raise ValueError(
            f"teacher_head must have the {given.width} classes of head, got {teacher.width}; "
            "the two models must share a vocabulary, padded to the same width"
        )
    given.add(
        num_classes, softcap=softcap, teacher_softcap=teacher_softcap, temperature=temperature
    )
    given.weigh(reduction, denominator, weights=weights)
    source = head_source(
        precision, strategy, head=transpose_head, teacher_head=teacher_transpose_head
    )
    call = LossCall((), layout, implementation, _divergence(beta), source, reduction)
    return call.run(given.inputs | teacher.inputs)


def _divergence(beta: Any) -> Divergence:
    if not isinstance(beta, Real):
        raise TypeError(f"beta must be a static Python number, got {beta!r}")
    if not 0 <= float(beta) <= 1:
        raise ValueError(f"beta must be between 0 and 1, got {beta}")
    return Divergence(float(beta))
