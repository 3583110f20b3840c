"""How far a result may be off, for the self-check, the benchmarks and the tests."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike


class Tolerance(NamedTuple):
    roundings: int  # from the reference, in units of the type's precision
    from_peer: float  # from another library's result, relative to its norm


# An exponent of size 16 costs 16 roundings, and sums a few times that. The 16-bit types only store
# values, and each is rounded a few times at most. Peers, though, round every step to them.
TOLERANCES = {
    "float64": Tolerance(64, 1e-11),
    "float32": Tolerance(64, 2e-3),
    "bfloat16": Tolerance(2, 0.1),
    "float16": Tolerance(2, 0.1),
}


def tolerance(dtype: DTypeLike) -> float:
    """The error of a computation in `dtype`, relative to its largest result."""
    return float(jnp.finfo(dtype).eps) * TOLERANCES[jnp.dtype(dtype).name].roundings
