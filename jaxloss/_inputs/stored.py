"""Making every pass read the same numbers.

XLA copies the arithmetic that made an input into each pass, and rounds it differently in each, or
not at all. A row's maximum then no longer equals its largest logit, nor its mass the sum of its
targets.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._inputs.checks import is_floating
from jaxloss._inputs.table import Inputs, Per, described
from jaxloss_kernels.differentiable import with_slope_one


@with_slope_one
def _stored(x: Array) -> Array:
    return lax.optimization_barrier(x)


@with_slope_one
def _to_own_precision(x: Array) -> Array:
    # With float16's own exponent, this would flush its subnormal numbers.
    return lax.reduce_precision(x, jnp.finfo(jnp.float32).nexp, jnp.finfo(x.dtype).nmant)


def rounded(x: Array) -> Array:
    """A 16-bit array at its own precision. Unlike a barrier, this lets its producer fuse."""
    return _to_own_precision(x) if is_floating(x) and x.dtype.itemsize == 2 else x


def as_stored(inputs: Inputs) -> Inputs:
    """Logits must agree to the last bit. A matmul's operands are stored anyway."""

    def pinned(name: str, x: Array) -> Array:
        if described(name).barrier:
            return _stored(x)
        return x if described(name).per in (Per.STATE, Per.HEAD) else rounded(x)

    return {name: pinned(name, x) for name, x in inputs.items()}
