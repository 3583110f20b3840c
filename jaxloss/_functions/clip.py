"""Clipping a gradient on its way back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxloss._inputs import checks as check
from jaxloss_kernels.product import nan_where


def clip_gradient(x: ArrayLike, bound: ArrayLike) -> Array:
    """`x` itself, with its cotangent clipped elementwise to `[-bound, bound]`. Reverse mode only.

    >>> print(jax.grad(lambda x: 10 * jaxloss.clip_gradient(x, 0.5))(1.0))
    0.5

    Args:
        x: A floating-point array.
        bound: Not negative, and broadcastable to `x`. The result does not depend on it.
    """
    x, limit = check.floating("x", x), check.array("bound", bound)
    trailing = zip(limit.shape[::-1], x.shape[::-1], strict=False)
    if limit.ndim > x.ndim or any(size not in (1, full) for size, full in trailing):
        raise ValueError(f"bound must broadcast to the shape {x.shape} of x, got {limit.shape}")
    if check.on_host(limit) and not np.all(limit >= 0):
        raise ValueError(f"bound must not be negative, got {bound}")
    return _clip(jnp.asarray(x), jnp.asarray(limit))


@jax.custom_vjp
def _clip(x: Array, bound: Array) -> Array:
    return x


def _forward(x: Array, bound: Array) -> tuple[Array, Array]:
    return _clip(x, bound), bound


def _backward(bound: Array, cotangent: Array) -> tuple[Array, None]:
    bound = bound.astype(cotangent.dtype)
    return nan_where(~(bound >= 0), jnp.clip(cotangent, -bound, bound)), None


_clip.defvjp(_forward, _backward)
