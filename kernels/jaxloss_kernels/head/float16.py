"""Fitting the operands of the gradient matmuls into float16's narrow range.

Each row has a gain of its own, so that a heavy row neither overflows nor pushes the others into
the subnormal numbers. Gains are powers of two, and so round nothing.
"""

import jax.numpy as jnp
from jax import Array, lax

PEAK_EXPONENT = 15  # float16 ends just short of 2**16
LARGEST_GAIN_EXPONENT = 60  # of a row with next to no gradient; float32 must hold its products


def float16_gain(bound: Array) -> Array:
    """The largest power of two that keeps values up to `bound` in range."""
    # By its bits, since `jnp.ldexp` loses track of the mesh axes that its result varies over.
    info = jnp.finfo(jnp.float32)
    bits = lax.bitcast_convert_type(
        jnp.where(bound < jnp.inf, abs(bound), 1).astype(jnp.float32), jnp.int32
    )
    above = (bits >> info.nmant) + info.minexp  # the exponent of the next power of two
    room = jnp.minimum(PEAK_EXPONENT - above, LARGEST_GAIN_EXPONENT)
    gain = lax.bitcast_convert_type((room + 1 - info.minexp) << info.nmant, jnp.float32)
    return gain.astype(bound.dtype)


def against_gains(hidden: Array, gain: Array) -> tuple[Array, Array]:
    """Hidden states that undo each row's `gain` in a sum over rows, and the gain that is left."""
    undone = hidden.astype(gain.dtype) / gain
    common = float16_gain(jnp.max(jnp.abs(undone), where=jnp.isfinite(undone), initial=0))
    return (undone * common).astype(hidden.dtype), common
