"""Cutting an axis into tiles, or to a size."""

import jax.numpy as jnp
from jax import Array, lax


def even_parts(size: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts, of about `most` each, that cover `size`."""
    parts = max(-(-size // most), 1)
    return min(size, -(-size // (parts * multiple)) * multiple)


def resized(x: Array, axis: int, size: int) -> Array:
    """Cut off, or filled up with zeros."""
    if x.shape[axis] == size:
        return x
    ends = [(0, (size - own) * (index == axis), 0) for index, own in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros_like(x, shape=()), ends)
