"""Totals that outgrow 32 bits, kept as pairs of 32-bit words along the first axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._layout.shards import stacked

# A scatter adds one row after another, so its rounding grows with the rows that share a total.
_ROWS_PER_PARTIAL_TOTAL = 1024


def group_totals(terms: Array, groups: Array | None, num_groups: int | None) -> Array:
    """The sum of the terms in each group, or of all of them."""
    if groups is None or num_groups is None:
        return terms.sum(dtype=terms.dtype)
    terms, groups = terms.reshape(-1), groups.reshape(-1)
    size = max(_ROWS_PER_PARTIAL_TOTAL, num_groups)
    parts = -(-terms.size // size)
    part = jnp.arange(terms.size, dtype=jnp.int32) // size
    slot = jnp.where((groups >= 0) & (groups < num_groups), part * num_groups + groups, -1)
    totals = jax.ops.segment_sum(terms, slot, parts * num_groups)
    return totals.reshape(parts, num_groups).sum(0, dtype=terms.dtype)


def widen(total: Array) -> Array:
    """A count as `[high, low]` words, or a sum as `[rounded, remainder]` parts."""
    zero = jnp.zeros_like(total)
    return stacked([zero, total] if total.dtype == jnp.uint32 else [total, zero])


def add_counts(first: Array, second: Array) -> Array:
    low = first[1] + second[1]
    return jnp.stack([first[0] + second[0] + (low < first[1]).astype(low.dtype), low])


def add_sums(first: Array, second: Array) -> Array:
    """Compensated addition, good to about 48 bits."""
    # The barriers keep XLA from regrouping the sums, which it does around constants.
    first, second = lax.optimization_barrier((first, second))
    rough = first[0] + second[0]
    taken = rough - first[0]
    lost = (first[0] - (rough - taken)) + (second[0] - taken) + (first[1] + second[1])
    lost = jnp.where(jnp.isfinite(rough), lost, 0)
    rounded = rough + lost
    return jnp.stack([rounded, jnp.where(jnp.isfinite(rounded), lost - (rounded - rough), 0)])


def count_value(words: np.ndarray) -> np.ndarray:
    return (np.int64(words[0]) << 32) + np.int64(words[1])


def sum_value(parts: np.ndarray) -> np.ndarray:
    return np.float64(parts[0]) + np.float64(parts[1])
