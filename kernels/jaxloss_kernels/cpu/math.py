"""Forms of the tile primitives that XLA's CPU compiler runs quickly."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss_kernels.tiles import Math, Tile

# Adding this to a float32 rounds it to an integer, which then stands in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_NAN_BITS = np.float32(np.nan).view(np.uint32)
# Of (2**f - 1) / f for |f| <= 1/2, highest power first. exp is then within 7e-6.
_EXP2_COEFFICIENTS = (9.582853e-3, 5.5906425e-2, 2.40240986e-1, 6.93124193e-1)


def without_selects(label: Array | None, zero: Array) -> Math:
    """For folds. Every constant is derived from `zero`, and so is as private as that is."""
    info = jnp.finfo(zero.dtype)
    # `steep` takes the smallest difference there is to 1.
    one, steep, least = zero + 1, zero + 1 / info.tiny, zero + info.min

    def greater(a: Array, b: Array) -> Array:
        return jnp.minimum(jnp.maximum((a - b) * steep, zero), one)

    def off_label(tile: Tile, x: Array) -> Array:
        assert label is not None
        return x * jnp.minimum(jnp.abs(tile.column - label.astype(x.dtype)), one)

    def finite(x: Array) -> Array:
        return jnp.maximum(x, least)

    def map_finite(function: Callable[[Array], Array], x: Array) -> Array:
        bounded = finite(x)
        return function(bounded) + (x - bounded)

    def product(weight: Array, value: Array) -> Array:
        # With a weight, the floor overflows to -inf.
        return weight * jnp.maximum(value, least * (one + greater(jnp.abs(weight), zero)))

    return Math(
        constant=lambda value: zero + value,
        greater=greater,
        at_least=lambda a, b: one - greater(b, a),
        off_label=off_label,
        finite=finite,
        exponent=finite,
        map_finite=map_finite,
        product=product,
    )


def exp_for_bfloat16(x: Array) -> Array:
    """`exp` of float32 below 88, with an error far below the rounding that follows."""
    power = jnp.where(x < -88, -127, x * np.float32(np.log2(np.e)))
    whole = lax.bitcast_convert_type(power + _ROUNDER, jnp.int32) - _ROUNDER.view(np.int32)
    fraction = power - whole.astype(jnp.float32)
    series = jnp.float32(_EXP2_COEFFICIENTS[0])
    for coefficient in (*_EXP2_COEFFICIENTS[1:], 1.0):
        series = series * fraction + coefficient
    return series * lax.bitcast_convert_type((whole + 127) << 23, jnp.float32)


def to_bfloat16(x: Array) -> Array:
    """Rounds float32 to nearest, with ties away from zero, in fewer instructions than XLA."""
    # A NaN with all its low bits set would carry into the sign.
    bits = jnp.where(x == x, lax.bitcast_convert_type(x, jnp.uint32), _NAN_BITS)
    return lax.bitcast_convert_type(((bits + 0x8000) >> 16).astype(jnp.uint16), jnp.bfloat16)


def flagged_by_column(tile: Tile, flag: Array, x: Array) -> Array:
    """A select that is the same all along a short row becomes a branch, which is not vectorised."""
    bits = lax.bitcast_convert_type(jnp.abs(flag), f"int{8 * flag.itemsize}")
    return jnp.where(tile.column.astype(bits.dtype) < bits, x, 0)
