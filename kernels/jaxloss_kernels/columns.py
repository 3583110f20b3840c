"""Reading and writing a few columns of each row, outside the back ends' passes.

`columns` is `[*rows, k]`. One that is out of range lies in another tile or shard, or is none.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxloss_kernels.bits import from_bits, to_bits
from jaxloss_kernels.varying import vary, varying_axes


def are_inside(columns: Array, width: int) -> Array:
    return (columns >= 0) & (columns < width)


def _each_row(function: Callable[..., Array], rank: int) -> Callable[..., Array]:
    return function if rank == 0 else jax.vmap(_each_row(function, rank - 1))


def _read(values: Array, columns: Array, width: int) -> Array:
    return jnp.take_along_axis(values, columns, -1, mode="promise_in_bounds")


def _spread(values: Array, columns: Array, width: int) -> Array:
    """The transpose of `_read`."""

    def of_row(values: Array, columns: Array) -> Array:
        return jnp.zeros_like(values, shape=width).at[columns].add(values)

    return _each_row(of_row, values.ndim - 1)(values, columns)


def _linear(function: Callable[..., Array], transpose: Callable[[], Primitive]) -> Primitive:
    """Hides indexing from `checkify`, which fails on it under `checkpoint` and when transposed."""
    primitive = Primitive(f"jaxloss{function.__name__}_columns")
    primitive.def_impl(function)
    primitive.def_abstract_eval(
        lambda *kinds, width: jax.make_jaxpr(partial(function, width=width))(*kinds).out_avals[0]
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    ad.defjvp(
        primitive, lambda tangent, _, at, width: primitive.bind(tangent, at, width=width), None
    )
    ad.primitive_transposes[primitive] = lambda cotangent, _, at, width: [
        transpose().bind(ad.instantiate_zeros(cotangent), at, width=width),
        None,
    ]
    batching.primitive_batchers[primitive] = lambda operands, axes, width: (
        primitive.bind(*jax.vmap(lambda *x: x, tuple(axes))(*operands), width=width),
        0,
    )
    return primitive


_read_p: Primitive = _linear(_read, lambda: _spread_p)
_spread_p: Primitive = _linear(_spread, lambda: _read_p)


def _bound(primitive: Primitive, values: Array, columns: Array, width: int) -> Array:
    operands = values, jnp.clip(columns, 0, width - 1)
    return primitive.bind(*vary(operands, varying_axes(operands)), width=width)


def read(values: Array, columns: Array) -> Array:
    """Any of the row's values stands in for a column that is out of range."""
    return _bound(_read_p, values, columns, values.shape[-1])


def written(values: Array, columns: Array, new: Array | float) -> Array:
    def of_row(values: Array, columns: Array, new: Array) -> Array:
        return values.at[columns].set(new, mode="drop", wrap_negative_indices=False)

    new = jnp.broadcast_to(jnp.asarray(new).astype(values.dtype), columns.shape)
    return from_bits(_each_row(of_row, values.ndim - 1)(to_bits(values), columns, to_bits(new)))


def marked(columns: Array, width: int) -> Array:
    """A mask, `[*rows, width]`."""
    return _bound(_spread_p, are_inside(columns, width).astype(jnp.int32), columns, width) != 0
