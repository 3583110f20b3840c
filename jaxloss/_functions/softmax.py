"""Softmax and log-softmax."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxloss._inputs import checks as check
from jaxloss._inputs.checks import Checked
from jaxloss._inputs.table import Inputs
from jaxloss._layout import MeshLayout, checked_layout
from jaxloss._run.backends import Implementation
from jaxloss._run.softmax import SoftmaxCall

Axis = int | tuple[int, ...] | None


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array:
    """`exp(x) / sum(exp(x))` over `axis`, computed in float32 at least and returned in `x`'s type.

    >>> jaxloss.softmax(jnp.array([0.0, 0.0, 7.0]), where=jnp.array([True, True, False]))
    Array([0.5, 0.5, 0. ], dtype=float32)

    Args:
        x: Scores of any rank. The result has their shape.
        axis: The class axis or axes. `None` means all.
        where: False for classes that are absent, as those at `-inf` are. Broadcasts against
            `x`. An absent class has probability 0 and gradient 0, even in a row with no other.
        layout: The mesh axes that split rows and classes.
        implementation: `"auto"`, `"xla"`, `"pallas"`, `"gpu_interpret"` or `"tpu_interpret"`.
    """
    return _checked(False, x, axis, where, layout, implementation)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array:
    """`x - logsumexp(x)` over `axis`, accurate near 0 too. Absent classes give `-inf`.

    >>> print(f"{jaxloss.log_softmax(jnp.array([20.0, 0.0, 0.0]))[0]:.4e}")
    -4.1223e-09

    Args:
        x: Scores of any rank. The result has their shape and type.
        axis, where, layout, implementation: As in `softmax`.
    """
    return _checked(True, x, axis, where, layout, implementation)


def _checked(
    logarithmic: bool, x: Any, axis: Axis, where: Any, layout: Any, implementation: Any
) -> Array:
    x = check.array("x", x)
    x = check.floating("x", x.astype("float32") if x.dtype.kind in "biu" else x)
    # Counted from the end, the axes stay where they are if the mask adds leading ones.
    from_end = [each - x.ndim for each in check.class_axes(axis, "x", x.shape)]
    inputs = {"logits": x} if where is None else _broadcast(x, check.boolean("where", where))
    axes = tuple(each + inputs["logits"].ndim for each in from_end)
    layout = layout and checked_layout(layout)
    return SoftmaxCall(axes, layout, implementation, logarithmic).run(inputs)


def _broadcast(x: Checked, mask: Checked) -> Inputs:
    """As in `jax.nn`, either may be the smaller. The mask keeps its axes of size 1."""
    try:
        shape = jnp.broadcast_shapes(x.shape, mask.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"where must broadcast against x of shape {x.shape}, got {mask.shape}"
        ) from None
    if mask.ndim < len(shape):
        mask = mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape)
    return {"logits": x if x.shape == shape else jnp.broadcast_to(x, shape), "where": mask}
