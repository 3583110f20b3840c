"""Fixing the bits of an array that XLA may compute again in each pass that reads it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


def with_slope_one(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`function`, differentiated as the identity is."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), tangents[0]))
    return wrapped


@with_slope_one
def _to_own_precision(x: Array) -> Array:
    # With float16's own exponent, this would flush its subnormal numbers.
    return lax.reduce_precision(x, jnp.finfo(jnp.float32).nexp, jnp.finfo(x.dtype).nmant)


def rounded(x: Array) -> Array:
    """A 16-bit array at its own precision. Unlike a barrier, this lets its producer fuse."""
    return _to_own_precision(x) if x.dtype in (jnp.float16, jnp.bfloat16) else x


@with_slope_one
def unfused(x: Array) -> Array:
    """Keeps the product that made `x` from being fused, unrounded, with a subtraction."""
    return jnp.where(x == 0, 0, x)


def pinned(x: Array) -> Array:
    """With the bits that `x` would have if it were stored."""
    return rounded(x) if x.dtype.itemsize == 2 else unfused(x)
