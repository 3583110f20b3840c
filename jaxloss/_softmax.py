"""Softmax and log-softmax."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxloss import _arguments as check
from jaxloss._arguments import Checked, Inputs
from jaxloss._axes import classes_back, classes_last, original_axis
from jaxloss._backends import IMPLEMENTATIONS, Dispatch, Implementation
from jaxloss._distribute import distribute
from jaxloss._layout import MeshLayout, checked_layout
from jaxloss._linear_map import linear_map, zero_tangents
from jaxloss._shards import Shards
from jaxloss._stored import as_stored, rounded
from jaxloss_kernels.arithmetic import softmax as passes
from jaxloss_kernels.engine import Engine, Wide
from jaxloss_kernels.product import spoiled
from jaxloss_kernels.tiles import Math, Row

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
        x: Scores of any rank.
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

    The arguments are those of `softmax`.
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
    check.choice("implementation", implementation, IMPLEMENTATIONS)
    layout = layout and checked_layout(layout)
    return _run(logarithmic, axes, layout, implementation, inputs)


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


class _Normalize(NamedTuple):
    logarithmic: bool
    dispatch: Dispatch


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    logarithmic: bool,
    axes: tuple[int, ...],
    layout: MeshLayout | None,
    implementation: Implementation,
    inputs: Inputs,
) -> Array:
    kind = "log_softmax" if logarithmic else "softmax"

    def on_device(shards: Shards, wide: Wide) -> Array:
        *rows, width = wide["logits"].shape
        matrix = jax.ShapeDtypeStruct((math.prod(rows), width), wide["logits"].dtype)
        axis = original_axis(len(rows), axes)
        how = _Normalize(logarithmic, Dispatch(implementation, kind, matrix, shards, axis))
        return _normalize(how, shards.spread(wide, {})[0])[0]

    with jax.named_scope(kind):
        result = distribute(on_device, classes_last(as_stored(inputs), axes), layout)
        return classes_back(result, inputs["logits"], axes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalize(how: _Normalize, wide: Wide) -> tuple[Array, Row]:
    """The result, and the per-row normalizer from which it can be made again."""

    def forward(engine: Engine, wide: Wide) -> tuple[Array, Row]:
        row_pass = passes.forward(how.logarithmic, wide["logits"].dtype)
        summary, result = engine.fold_and_write(*row_pass, wide, {})
        return result, passes.normalizer(summary, {}, Math())

    return how.dispatch(forward, wide)


@partial(_normalize.defjvp, symbolic_zeros=True)
def _normalize_jvp(how: _Normalize, primals: Any, tangents: Any) -> Any:
    result, normalizer = _normalize(how, *primals)
    # A 16-bit result is too coarse to differentiate from, so there the input is kept instead.
    coarse = result.dtype.itemsize == 2
    kept = (primals[0], normalizer) if coarse else ({"logits": result}, {})

    def pushforward(kept: tuple[Wide, Row], tangent: Array) -> Array:
        output = kept[0]["logits"]
        if coarse:
            output, _ = _normalize(how, kept[0] | {"logits": output.astype(jnp.float32)})
        # A row of NaN is set aside until the end, so that a caller can mask it.
        unsound = jnp.isnan(output)
        output = jnp.where(unsound, -1, output)
        absent = output == (-jnp.inf if how.logarithmic else 0)
        probability = jnp.exp(output) if how.logarithmic else output
        moving = jnp.where(absent, 0, tangent.astype(output.dtype))
        mean = how.dispatch.shards.sum_over_classes((probability * moving).sum(-1, keepdims=True))
        slope = jnp.where(absent, 0, 1) if how.logarithmic else probability
        return spoiled(unsound, slope * (moving - mean)).astype(tangent.dtype)

    def pullback(engine: Engine, kept: tuple[Wide, Row], cotangent: Array) -> Array:
        row_pass = passes.backward(how.logarithmic, cotangent.dtype)
        wide = kept[0] | {"cotangent": rounded(cotangent)}
        return engine.fold_and_write(*row_pass, wide, kept[1])[1]

    backward = partial(how.dispatch, pullback)
    tangent = linear_map(pushforward, backward, kept, tangents[0]["logits"], result)
    return (result, normalizer), (tangent, zero_tangents(normalizer))
