"""Reading and writing a few columns of each row, outside the back ends' passes.

`columns` is `[*rows, k]`. One that is out of range lies in another tile or shard, or is none.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.bits import from_bits, to_bits


def are_inside(columns: Array, width: int) -> Array:
    return (columns >= 0) & (columns < width)


def read(values: Array, columns: Array) -> Array:
    """Any of the row's values stands in for a column that is out of range."""
    nearest = jnp.clip(columns, 0, values.shape[-1] - 1)
    return jnp.take_along_axis(values, nearest, -1, mode="promise_in_bounds")


def written(values: Array, columns: Array, new: Array | float) -> Array:
    def of_row(values: Array, columns: Array, new: Array) -> Array:
        return values.at[columns].set(new, mode="drop", wrap_negative_indices=False)

    for _ in values.shape[:-1]:
        of_row = jax.vmap(of_row)
    new = jnp.broadcast_to(jnp.asarray(new).astype(values.dtype), columns.shape)
    return from_bits(of_row(to_bits(values), columns, to_bits(new)))


def marked(columns: Array, like: Array) -> Array:
    """A mask of the shape of `like`."""
    return written(jnp.zeros_like(like, bool), columns, True)
