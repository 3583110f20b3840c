"""Reductions as the compiler's own loops, where sums share their exponentials and may hold selects.

Such a loop is vectorised only if it is unrolled, so each sum is over a few terms.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss_kernels.operands import from_column
from jaxloss_kernels.sizes import even_parts
from jaxloss_kernels.tiles import Fold, Math, Operands, Summary, Sums, lowest
from jaxloss_kernels.xla import per_row, whole_tile

# A loop is unrolled up to about this many operations, counted over all its terms.
MOST_OPERATIONS = 120
FEWEST_TERMS, MOST_TERMS = 4, 16
# With more classes, or more loops to a row, other forms are quicker.
MOST_CLASSES, MOST_LOOPS = 32, 4
# A wide row is cut into this many slices, each a whole number of vectors.
SLICES, LANES = FEWEST_TERMS, 8


def _terms(fold: Fold, operands: Operands, shift: Array | None, axis: int = -1) -> Sums:
    tile = whole_tile(operands, Math(), axis)
    terms = fold.terms(tile, None if shift is None else per_row(shift, axis))
    return {name: jnp.broadcast_to(x, tile.wide["logits"].shape) for name, x in terms.items()}


def _terms_in_a_loop(fold: Fold, operands: Operands, shift: Any, axis: int) -> int:
    steps = jax.make_jaxpr(partial(_terms, fold, operands, axis=axis))(shift).eqns
    shape = operands.wide["logits"].shape
    length = sum(getattr(step.outvars[0].aval, "shape", None) == shape for step in steps)
    return min(max(MOST_OPERATIONS // max(length, 1), FEWEST_TERMS), MOST_TERMS)


def _reduced(values: Sums, combine: Callable[..., Array], identity: float, axis: int) -> Sums:
    """XLA hands a lone reduction to its library, which is slow to start on each row."""
    if len(values) == 1:
        ((name, x),) = values.items()
        twice = _reduced({"first": x, "second": x}, combine, identity, axis)
        return {name: jnp.maximum(*twice.values())}
    starts = {name: np.array(identity, x.dtype) for name, x in values.items()}
    return values and lax.reduce(values, starts, partial(jax.tree.map, combine), (axis,))


def _summed(terms: Sums, axis: int) -> Sums:
    return _reduced(terms, lax.add, 0, axis)


def _columns(operands: Operands, start: int, stop: int, axis: int = -1) -> Operands:
    wide = {
        name: x if x.shape[axis] == 1 else lax.slice_in_dim(x, start, stop, axis=axis)
        for name, x in operands.wide.items()
    }
    label = None if operands.label is None else operands.label - start
    return Operands(wide, from_column(operands.row, start), label)


def _in_loops(fold: Fold, operands: Operands, shift: Array | None, axis: int = -1) -> Sums:
    """The sums over all the classes, in as few loops as can be unrolled."""
    logits, most = operands.wide["logits"], _terms_in_a_loop(fold, operands, shift, axis)
    width, size = logits.shape[axis], even_parts(logits.shape[axis], most, 1)
    pieces = (_columns(operands, at, min(at + size, width), axis) for at in range(0, width, size))
    sums = (_summed(_terms(fold, each, shift, axis), logits.ndim + axis) for each in pieces)
    return reduce(partial(jax.tree.map, jnp.add), sums)


def _shift(fold: Fold, operands: Operands, axis: int) -> Array | None:
    if fold.peak is None:
        return None
    peak = fold.peak(whole_tile(operands, Math(), axis))
    return _reduced({"peak": peak}, lax.max, lowest(peak.dtype), peak.ndim + axis)["peak"]


def has_few_classes(fold: Fold, operands: Operands, axis: int) -> bool:
    """Whether a few loops cover each row, whose classes are on `axis`."""
    logits = operands.wide["logits"]
    # From two whole vectors on, a wider type gains only on some chips, and a label has a shortcut.
    most = MOST_CLASSES if logits.itemsize == 2 and fold.at_label is None else 2 * LANES - 1
    if (width := logits.shape[axis]) > most:
        return False
    shift = jax.eval_shape(partial(_shift, fold, operands, axis))
    return width <= MOST_LOOPS * _terms_in_a_loop(fold, operands, shift, axis)


def over_few_classes(fold: Fold, operands: Operands, axis: int) -> Summary:
    shift = _shift(fold, operands, axis)
    return Summary(shift, _in_loops(fold, operands, shift, axis))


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
    return jax.tree.map(jnp.add, sums, _in_loops(fold, _columns(operands, even, width), shift))
