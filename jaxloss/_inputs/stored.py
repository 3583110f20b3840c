"""Making every pass read the same numbers.

XLA copies the arithmetic that made an input into each pass, and rounds it differently in each, or
not at all. A row's maximum then no longer equals its largest logit, nor its mass the sum of its
targets.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxloss._inputs.table import Inputs, Per, described
from jaxloss._primitives.identity import identity_primitive
from jaxloss_kernels.rounding import rounded, with_slope_one

# Other platforms' back ends pin the bits of each logit as they read it, and so store none.
_stored_p = identity_primitive("jaxloss_stored_on_cpu")
mlir.register_lowering(_stored_p, lambda _, x: [x])
mlir.register_lowering(_stored_p, mlir.lower_fun(lax.optimization_barrier, False), "cpu")


def as_stored(inputs: Inputs) -> Inputs:
    """Logits must agree to the last bit. A matmul's operands are stored anyway."""

    def pinned(name: str, x: Array) -> Array:
        if described(name).barrier:
            return _stored_p.bind(x)
        return x if described(name).per in (Per.STATE, Per.HEAD) else rounded(x)

    return {name: pinned(name, x) for name, x in inputs.items()}


def sent_as(name: str, x: Array, operand_type: DTypeLike | None) -> DTypeLike:
    """An operand that its matmul will narrow is narrowed before it goes to another device."""
    if operand_type is None or described(name).per not in (Per.STATE, Per.HEAD):
        return x.dtype
    return min(x.dtype, jnp.dtype(operand_type), key=lambda dtype: dtype.itemsize)


def cast_before_gathered(inputs: Inputs) -> Inputs:
    """On Auto axes XLA gathers a head and then casts it, if the cast has more than one reader."""
    heads = {name: x for name, x in inputs.items() if described(name).per is Per.HEAD}
    barrier = with_slope_one(lax.optimization_barrier)
    return inputs | {name: barrier(x) for name, x in heads.items() if x.dtype.itemsize == 2}
