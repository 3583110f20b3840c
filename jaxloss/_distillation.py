"""Divergences between a student's softmax and a teacher's."""

from numbers import Real
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxloss import _arguments as check
from jaxloss import _labels
from jaxloss._arguments import Inputs
from jaxloss._axes import class_width, row_shape
from jaxloss._backends import Implementation
from jaxloss._call import Call, run
from jaxloss._labels import Reduction
from jaxloss._layout import MeshLayout, total_classes
from jaxloss._linear import Strategy, head_source, projection
from jaxloss_kernels.arithmetic.divergence import Divergence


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

    >>> print(f"{jaxloss.distillation_loss(jnp.zeros(2), jnp.array([0.0, -jnp.inf])):.6f}")
    0.693147

    Args:
        logits: The student's.
        teacher_logits: Of the same shape.
        beta: Static. 0 gives KL(teacher ‖ student) and 1 gives KL(student ‖ teacher). In between
            it is `beta * KL(teacher ‖ m) + (1 - beta) * KL(student ‖ m)`, where
            `m = beta * teacher + (1 - beta) * student`.
        temperature: Divides both sets of logits. The loss is not rescaled.

    The other arguments are those of `cross_entropy`, and act on both sets of logits.
    """
    logits = check.floating("logits", logits)
    teacher = check.floating("teacher_logits", teacher_logits)
    check.shaped("teacher_logits", teacher, logits.shape, "that of logits")
    axes = check.class_axes(axis, "logits", logits.shape)
    rows, width = row_shape(logits.shape, axes), class_width(logits.shape, axes)
    inputs = {
        "logits": logits,
        **_frozen({"teacher": teacher}),
        **check.class_mask(where, logits.shape),
        **check.class_limit(num_classes, total_classes(width, layout)),
        **check.options(temperature=temperature),
        **_labels.weighting(rows, width, weights, None, reduction, denominator),
    }
    return run(Call(_divergence(beta), reduction, layout, implementation, axes=axes), inputs)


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

    The hidden sizes may differ; the rows and the vocabulary must agree. Arguments are those of
    `distillation_loss` and `linear_cross_entropy`, and each `teacher_` one mirrors the student's.

    >>> student = jnp.ones((3, 4)), jnp.ones((4, 9))
    >>> teacher = jnp.ones((3, 6)), jnp.ones((6, 9))
    >>> print(jaxloss.linear_distillation_loss(*student, *teacher))
    0.0
    """
    inputs, rows, width = projection(hidden, head, bias, transpose_head)
    teacher, teacher_rows, teacher_width = projection(
        teacher_hidden, teacher_head, teacher_bias, teacher_transpose_head, "teacher_"
    )
    if teacher_rows != rows:
        raise ValueError(f"teacher_hidden must have the rows {rows} of hidden, got {teacher_rows}")
    if teacher_width != width:
        raise ValueError(
            f"teacher_head must have the {width} classes of head, got {teacher_width}; "
            "the two models must share a vocabulary, padded to the same width"
        )
    inputs |= {
        **_frozen(teacher | check.options(teacher_softcap=teacher_softcap)),
        **check.class_limit(num_classes, total_classes(width, layout)),
        **check.options(softcap=softcap, temperature=temperature),
        **_labels.weighting(rows, width, weights, None, reduction, denominator),
    }
    source = head_source(
        precision, strategy, head=transpose_head, teacher_head=teacher_transpose_head
    )
    return run(Call(_divergence(beta), reduction, layout, implementation, source), inputs)


def _frozen(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: x if check.on_host(x) else lax.stop_gradient(x), inputs)


def _divergence(beta: Any) -> Divergence:
    if not isinstance(beta, Real):
        raise TypeError(f"beta must be a static Python number, got {beta!r}")
    if not 0 <= float(beta) <= 1:
        raise ValueError(f"beta must be between 0 and 1, got {beta}")
    return Divergence(float(beta))
