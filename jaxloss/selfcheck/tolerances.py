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


class ChipErrors(NamedTuple):
    """The worst errors of a chip's float32 functions, in ULP, that `TOLERANCES` has no room for."""

    exp: float = 0
    reciprocal: float = 0
    tanh: float = 0


def chip_errors(device_kind: str) -> ChipErrors:
    """From JAX's table, https://docs.jax.dev/en/latest/accuracy.html."""
    if device_kind.startswith(("TPU v2", "TPU v3", "TPU v4", "TPU v5 lite", "TPU v5e")):
        return ChipErrors(116, 198, 1365.5)
    if device_kind.startswith("TPU v5"):
        return ChipErrors(109.5, 40, 92)
    return ChipErrors(65, 1.5, 1.5) if device_kind.startswith("TPU") else ChipErrors()


def tolerance(dtype: DTypeLike) -> float:
    """The error of a computation in `dtype`, relative to its largest result."""
    return float(jnp.finfo(dtype).eps) * TOLERANCES[jnp.dtype(dtype).name].roundings
