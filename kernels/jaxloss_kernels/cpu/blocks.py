"""Unrolled loops over a block of rows at a time.

Their partial sums then stay in the cache. A block has an even number of rows, because XLA does not
vectorise across rows that it shares unevenly between two threads.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.cpu.unrolled import MOST_CLASSES
from jaxloss_kernels.sizes import even_parts
from jaxloss_kernels.tiles import Operands

BLOCK_LOGITS = 2**20
# From these sizes on, blocks pay for any rows, and for an odd number of short ones.
FEWEST_LOGITS, FEWEST_IN_ODD_ROWS = 2**22, 2**17


def has_odd_short_rows(logits: Array) -> bool:
    width = logits.shape[-1]
    odd = logits.size // width % 2 == 1
    return odd and width <= MOST_CLASSES and logits.size >= FEWEST_IN_ODD_ROWS


def by_rows[Result](run: Callable[..., Result], operands: Operands, *per_row: Any) -> Result:
    """`run(operands, *per_row)`, whose results have an entry for each row."""
    logits = operands.wide["logits"]
    rows = max(logits.shape[:-1], default=1)
    if rows <= 2 or not (logits.size >= FEWEST_LOGITS or has_odd_short_rows(logits)):
        return run(operands, *per_row)
    most = min(rows * BLOCK_LOGITS // logits.size, rows // 2) + 1
    axis, length = logits.shape.index(rows), even_parts(rows, most, 2)
    starts = range(0, rows, length)

    def run_from(start: Array) -> Result:
        def block(x: Array) -> Array:
            shared = x.ndim == 0 or x.shape[axis] == 1
            return x if shared else lax.dynamic_slice_in_dim(x, start, length, axis)

        return run(*jax.tree.map(block, (operands, *per_row)))

    def joined(parts: Array) -> Array:
        # A dynamic slice stays inside its array, so the last block overlaps the one before it.
        last = lax.slice_in_dim(parts[-1], starts[-1] - rows, None, axis=axis)
        others = lax.collapse(jnp.moveaxis(parts[:-1], 0, axis), axis, axis + 2)
        return jnp.concatenate([others, last], axis)

    return jax.tree.map(joined, lax.map(run_from, jnp.array(starts, jnp.int32)))
