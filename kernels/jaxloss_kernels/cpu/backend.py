"""The CPU back end.

XLA's CPU compiler runs a reduction in one vectorised pass only if all that feeds it is arithmetic,
with no comparison or select, and nothing in it is shared with another reduction. Otherwise it
writes the terms out in float32 first, which is several times slower. So here comparisons are
spelled as arithmetic, and each reduction is given a private view of its inputs.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.cpu.math import exp_for_bfloat16, to_bfloat16, without_selects
from jaxloss_kernels.tiles import (
    Fold,
    Math,
    Operands,
    Summary,
    Sums,
    Tile,
    Write,
    accumulator_type,
    presence,
)
from jaxloss_kernels.xla import (
    XlaBackend,
    logits_of,
    row_maximum,
    row_sum,
    whole_tile,
    without_mask,
)

# Below this many elements XLA does not use those passes, and selects are cheaper.
FEWEST_ELEMENTS = 4096
# A reduction over a wider row than this takes ten times as long, unless it is done in windows.
WIDEST_ROW, WINDOW = 32768, 2048
# Column indices are compared in floating point.
MOST_CLASSES = 2**24


def _private_view(operands: Operands, shift: Array | None, owner: str) -> tuple[Tile, Any]:
    """The tile and the shift, in a form that XLA does not recognise in any other owner's view."""
    dtype = accumulator_type(operands.wide["logits"].dtype)
    column = whole_tile(operands, Math()).column.astype(dtype)
    # Equal barriers are merged, so each carries a zero that is paired with a number of its own.
    marked_zero = jnp.array([0, zlib.crc32(owner.encode())], dtype)
    operands, shift, column, marked_zero = lax.optimization_barrier(
        (operands, shift, column, marked_zero)
    )
    tile = whole_tile(operands, without_selects(operands.label, marked_zero[0]))
    return tile._replace(column=column), None if shift is None else shift[..., None]


def _in_windows(values: Array, combine: Callable[..., Array], identity: float) -> Array:
    """Reduces wide rows part of the way."""
    width = values.shape[-1]
    if width <= WIDEST_ROW:
        return values
    rows = values.ndim - 1
    window, padding = (1,) * rows + (WINDOW,), [(0, 0)] * rows + [(0, -width % WINDOW)]
    partial = lax.reduce_window(values, identity, combine, window, window, padding)
    return lax.optimization_barrier(partial)


def _masked_once(operands: Operands) -> Operands:
    """A mask takes a select, so it is applied once for all reductions, in the stored type."""
    present = presence(whole_tile(operands, Math()))
    if present is None:
        return operands
    masked = {name: jnp.where(present, x, -jnp.inf) for name, x in logits_of(operands).items()}
    return without_mask(operands, masked)


@dataclass(frozen=True)
class CpuBackend(XlaBackend):
    """Gives the same results as `XlaBackend`."""

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        logits = operands.wide["logits"]
        symbolic = jax.export.is_symbolic_dim(logits.size)
        if symbolic or logits.size < FEWEST_ELEMENTS or logits.shape[-1] > MOST_CLASSES:
            return super().fold(fold, operands)
        operands = _masked_once(operands)
        owner, shift = fold.terms.__qualname__, None
        # Adding the view's zero keeps its mark from being dropped as unused.
        if fold.peak is not None:
            tile, _ = _private_view(operands, None, owner)
            shift = row_maximum(
                _in_windows(fold.peak(tile), lax.max, -jnp.inf)
            ) + tile.math.constant(0)

        def sums(index: int) -> Sums:
            tile, seen = _private_view(operands, shift, f"{owner}:{index}")
            terms = fold.terms(tile, seen)
            return {
                name: row_sum(_in_windows(term, lax.add, 0.0)) + tile.math.constant(0)
                for name, term in terms.items()
            }

        first = sums(0)
        return Summary(shift, {n: sums(i)[n] if i else first[n] for i, n in enumerate(first)})

    def write(self, write: Write, operands: Operands) -> Array:
        # Keeps per-row arithmetic from being redone for every element.
        operands = operands._replace(row=lax.optimization_barrier(operands.row))
        if write.dtype != jnp.bfloat16 or operands.wide["logits"].dtype == jnp.float64:
            return super().write(write, operands)
        return to_bfloat16(write.values(whole_tile(operands, Math(exp=exp_for_bfloat16))))
