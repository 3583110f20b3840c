"""Drop-in replacements for optax's softmax losses."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxloss._functions.cross_entropy import cross_entropy
from jaxloss._inputs import checks as check
from jaxloss._inputs.axes import row_shape
from jaxloss._inputs.checks import Checked
from jaxloss._layout import MeshLayout
from jaxloss._run.loss import LossCall
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.source import Logits


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`-sum(labels * log_softmax(logits))` of each row: `[..., V]` and `[..., V]` give `[...]`.

    `where` has the logits' rank or the rows'. The terms that it masks are left out of the sum.
    The loss is linear in the targets, which unlike those of `cross_entropy` may be negative.

    >>> jaxloss.softmax_cross_entropy(jnp.zeros((1, 2)), jnp.array([[0, 1]]))
    Array([0.6931472], dtype=float32)
    """
    return _dense(logits, labels, axis, where)


def _dense(
    logits: Any, labels: Any, axis: Any = -1, where: Any = None, layout: MeshLayout | None = None
) -> Array:
    logits, targets = check.floating("logits", logits), check.array("labels", labels)
    check.shaped("labels", targets, logits.shape, "one target per logit")
    targets = targets.astype("float32") if targets.dtype.kind in "biu" else targets
    axes = check.class_axes(axis, "logits", logits.shape)
    inputs = {"logits": logits, "targets": check.floating("labels", targets)}
    if (mask := _mask(where, logits.shape, axes)) is not None:
        inputs |= {"where": mask, "targets": jnp.where(mask, targets, 0)}
    objective = CrossEntropy(dense=True, signed=True)
    return LossCall(axes, layout, "auto", objective, Logits(), "none").run(inputs)


def safe_softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`softmax_cross_entropy` over the last axis, which already takes `0 * log(0)` to be 0."""
    return softmax_cross_entropy(logits, labels)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`-log_softmax(logits)[label]` of each row: `[..., V]` and class ids `[...]` give `[...]`.

    No label is ignored: a negative one is invalid. With several axes, a label indexes them
    flattened. `where` has the logits' rank or the rows'. A row that it masks whole costs 0;
    otherwise a masked label costs `+inf`.

    >>> jaxloss.softmax_cross_entropy_with_integer_labels(jnp.zeros((1, 2)), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """
    return _integer(logits, labels, axis, where)


def _integer(
    logits: Any, labels: Any, axis: Any = -1, where: Any = None, layout: MeshLayout | None = None
) -> Array:
    logits, ids = check.floating("logits", logits), check.array("labels", labels)
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"labels must be integer class ids, got {ids.dtype}; pass labels.astype(int), or for "
            "dense targets call softmax_cross_entropy"
        )
    axes = check.class_axes(axis, "logits", logits.shape)
    mask = _mask(where, logits.shape, axes)
    weights = None
    if mask is not None:
        rows = row_shape(logits.shape, axes)
        weights = _library(mask).broadcast_to(mask.any(axes), rows)
    return cross_entropy(
        logits,
        ids,
        axis=axes,
        where=mask,
        weights=weights,
        ignore_index=None,
        reduction="none",
        layout=layout,
    )


WITH_LAYOUT: dict[Callable[..., Any], Callable[..., Any]] = {
    softmax_cross_entropy: _dense,
    safe_softmax_cross_entropy: _dense,
    softmax_cross_entropy_with_integer_labels: _integer,
}
"""For `parallelize`, since optax's signatures have no `layout`."""


def _library(array: Checked) -> Any:
    """NumPy if it will do, so that host values are still checked."""
    return np if check.on_host(array) else jnp


def _mask(where: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Checked | None:
    if where is None:
        return None
    mask = check.array("where", where)
    if mask.ndim == len(shape) - len(axes):
        mask = _library(mask).expand_dims(mask, axes)
    return check.class_mask(mask, shape)
