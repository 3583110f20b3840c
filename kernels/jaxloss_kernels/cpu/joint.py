"""Several sums in one loop, where they share their exponentials and may hold selects.

Such a loop is vectorised only if the compiler unrolls it, so each sum is over a few terms.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss_kernels.operands import from_column
from jaxloss_kernels.tiles import Fold, Math, Operands, Sums
from jaxloss_kernels.xla import per_row, whole_tile

MOST_TERMS = 16
# With more slices, long arithmetic is not unrolled. Each is a whole number of vectors.
SLICES, LANES = 4, 8


def _terms(fold: Fold, operands: Operands, shift: Array | None, axis: int = -1) -> Sums:
    tile = whole_tile(operands, Math(), axis)
    terms = fold.terms(tile, None if shift is None else per_row(shift, axis))
    return {name: jnp.broadcast_to(x, tile.wide["logits"].shape) for name, x in terms.items()}


def _summed(terms: Sums, axis: int) -> Sums:
    zeros = {name: np.zeros((), x.dtype) for name, x in terms.items()}
    return terms and lax.reduce(terms, zeros, partial(jax.tree.map, lax.add), (axis,))


def over_few_classes(fold: Fold, operands: Operands, shift: Array | None, axis: int = -1) -> Sums:
    """Sums over all the classes, on `axis`. It is quick for up to `MOST_TERMS` of them."""
    return _summed(_terms(fold, operands, shift, axis), operands.wide["logits"].ndim + axis)


def _columns(operands: Operands, start: int, stop: int) -> Operands:
    wide = {n: x if x.shape[-1] == 1 else x[..., start:stop] for n, x in operands.wide.items()}
    label = None if operands.label is None else operands.label - start
    return Operands(wide, from_column(operands.row, start), label)


def over_slices(fold: Fold, operands: Operands, shift: Array | None) -> Sums:
    """Adds up a few slices of each row, column by column, and then what that leaves."""
    *rows, width = operands.wide["logits"].shape
    length = LANES * max(width // (SLICES * LANES), 1)
    even = width - width % length
    terms = _terms(fold, _columns(operands, 0, even), shift)
    parts = _summed({n: x.reshape(*rows, -1, length) for n, x in terms.items()}, len(rows))
    parts = jax.tree.map(lax.optimization_barrier, parts)
    short = length <= MOST_TERMS
    sums = _summed(parts, len(rows)) if short else {n: x.sum(-1) for n, x in parts.items()}
    if even == width:
        return sums
    last = over_few_classes(fold, _columns(operands, even, width), shift)
    return jax.tree.map(jnp.add, sums, last)
