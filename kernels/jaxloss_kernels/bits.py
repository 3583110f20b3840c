"""Moving 16-bit floats as integers.

XLA's CPU compiler widens a bfloat16 array to float32 before it slices, stacks or loops over it.
"""

import jax.numpy as jnp
from jax import Array, lax


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x


def slice_along(x: Array, start: Array | int, size: int, axis: int) -> Array:
    if size == x.shape[axis]:
        return x
    # Tying the array to the index keeps its conversion inside the loop, fused with the slice.
    x, start = lax.optimization_barrier((x, start))
    return from_bits(lax.dynamic_slice_in_dim(to_bits(x), start, size, axis))
