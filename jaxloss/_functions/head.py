"""The options that every function of the fused head takes."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from jaxloss._inputs import checks as check
from jaxloss._inputs.arguments import Arguments
from jaxloss_kernels.head import Head, Strategy

# These say the same as operands of that type do.
_PRESET_TYPES = {"BF16_BF16_F32": jnp.bfloat16, "F16_F16_F32": jnp.float16}


def head_source(
    given: Arguments,
    dtype: Any,
    precision: lax.PrecisionLike,
    strategy: Any,
    chunk_size: Any,
    **transposed: bool,
) -> Head:
    check.choice("strategy", strategy, get_args(Strategy))
    # Derivative rules are traced later, outside any `jax.default_matmul_precision` around the call.
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    preset = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if dtype is None and isinstance(preset, str) and preset in _PRESET_TYPES:
        dtype, precision = _PRESET_TYPES[preset], lax.Precision.DEFAULT
    return Head(
        frozenset(name for name, flag in transposed.items() if flag),
        precision,
        strategy,
        None if dtype is None else _operand_type(dtype),
        None if chunk_size is None else _chunk_size(chunk_size, given.rows),
    )


def _operand_type(dtype: Any) -> jnp.dtype:
    if not any(each == dtype for each in check.FLOATS):
        raise TypeError(f"dtype must be float16, bfloat16, float32, float64 or None, got {dtype!r}")
    return jax.dtypes.canonicalize_dtype(dtype)


def _chunk_size(given: Any, rows: tuple[int, ...]) -> int:
    if (size := check.integer("chunk_size", given)) < 1:
        raise ValueError(f"chunk_size must be at least 1, got {size}")
    if any(map(is_symbolic_dim, rows)):
        raise ValueError(
            f"chunk_size needs a fixed number of rows, got {rows}; export with fixed rows, or "
            "bound the memory with strategy='memory'"
        )
    return size
