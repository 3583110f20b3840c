"""The CPU back end.

XLA's CPU compiler runs a reduction in one vectorised pass only if all that feeds it is arithmetic,
with no comparison or select, and nothing in it is shared with another reduction. Otherwise it
writes the terms out in float32 first, which is several times slower. So here comparisons are
spelled as arithmetic, and each reduction is given a private view of its inputs. Where it is
quicker, a fold's sums share one loop instead (see `unrolled`).
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss_kernels.branching import everywhere
from jaxloss_kernels.cpu import blocks, host, unrolled
from jaxloss_kernels.cpu.math import (
    exp_for_bfloat16,
    flagged_by_column,
    to_bfloat16,
    without_selects,
)
from jaxloss_kernels.operands import logits_of, presence, without_mask
from jaxloss_kernels.tiles import (
    Fold,
    Math,
    Operands,
    Prepare,
    Shortcut,
    Summary,
    Sums,
    Tile,
    Write,
    accumulator_type,
)
from jaxloss_kernels.xla import XlaBackend, oriented, per_row, whole_tile

# Below this many elements XLA does not use those passes, and selects are cheaper.
FEWEST_ELEMENTS = 4096
# A private view's reduction over a wider row takes several times as long, unless in windows.
WIDEST_ROW, WINDOW = 32768, 2048
# Column indices are compared in floating point.
MOST_CLASSES = 2**24
# From this size on, a pass that a shortcut saves outweighs checking that it held.
FEWEST_FOR_SHORTCUTS = 2**16
# A write of so few classes is vectorised across rows, if it is unrolled and has no branch.
SHORT_ROW, SHORTEST_ROW = 32, 16
# A chain of passes is slow to start on each row, which a narrower one does not pay for.
NARROWEST_CHAIN = 16
# Up to this width, a shortcut and its write are quicker as one chain.
WIDEST_CHAINED_SHORTCUT = 512
# Beyond this size, what a quicker form stores costs more in fresh memory than it saves.
MOST_STORED_LOGITS = 6 * 2**20


@dataclass(frozen=True)
class CpuBackend(XlaBackend):
    """Gives the same results as `XlaBackend`."""

    whole_rows: bool = False  # whether the operands hold all classes, as shortcuts need
    automatic: bool = False  # whether the compiler may have split them, in unknown ways

    on_cpu = True

    def pinned(self, logits: Array) -> Array:
        """They have passed a barrier."""
        return logits

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        logits = operands.wide["logits"]
        if _is_small(logits) or logits.shape[-1] > MOST_CLASSES:
            return super().fold(fold, operands)
        operands = oriented(operands, self.axis)
        if unrolled.has_few_classes(fold, operands, self.axis):
            loops = partial(unrolled.over_few_classes, fold, axis=self.axis)
            return blocks.by_rows(loops, operands) if self._rows_are_contiguous else loops(operands)
        operands = self._masked_once(operands)
        if (shortcut := self._shortcut(fold, logits)) is None:
            return self._reduce(fold, operands)
        terms, holds, stand_in, _ = shortcut
        shift = None if stand_in is None else self.label_terms(fold, operands)[stand_in]
        attempt = self._reduce(Fold(fold.name, terms), operands, shift)
        return _unless(holds(attempt, operands.row), attempt, lambda: self._reduce(fold, operands))

    def _shortcut(self, fold: Fold, logits: Array) -> Shortcut | None:
        """The fold's, where it may be taken and pays."""
        pays = not _is_small(logits) and logits.size >= FEWEST_FOR_SHORTCUTS
        return fold.shortcut if self.whole_rows and pays else None

    def write(self, write: Write, operands: Operands) -> Array:
        logits = operands.wide["logits"]
        if _is_small(logits):
            return super().write(write, operands)
        # Keeps per-row arithmetic from being redone for every element.
        operands = operands._replace(row=lax.optimization_barrier(operands.row))
        width, narrowed = logits.shape[-1], write.dtype == jnp.bfloat16 and logits.itemsize < 8
        flat = self._rows_are_contiguous and _needs_flattening(write, operands, narrowed)
        math = Math(exp=exp_for_bfloat16) if narrowed else Math()
        if width <= SHORT_ROW and not flat:
            math = math._replace(flagged=flagged_by_column)
        tile = self.tile(operands, math)
        values = write.values(_flattened(tile) if flat else tile)
        values = to_bfloat16(values) if narrowed else values.astype(write.dtype)
        if flat:
            return lax.optimization_barrier(values).reshape(logits.shape)
        return jnp.moveaxis(values, self.axis, -1)

    @property
    def _rows_are_contiguous(self) -> bool:
        return self.axis == -1 and not self.automatic

    def fuses(self, write: Write, logits: Array) -> bool:
        if write.from_summary is None or _is_small(logits):
            return False
        narrow = logits.shape[-1] < NARROWEST_CHAIN and self.axis == -1
        if narrow and not blocks.has_odd_short_rows(logits):
            return False
        # The chain's float32 result is what the backward pass then reads.
        return logits.itemsize > 2 or logits.size <= MOST_STORED_LOGITS

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        """With no select and no barrier, XLA chains the passes while a row is in the cache."""
        logits = operands.wide["logits"]
        if (chained := self._chained_shortcut(fold, prepare, write, operands)) is not None:
            # As a second result, the summary would break the chain. Unless read, it is dropped.
            return self.fold(fold, operands), chained
        if not self.fuses(write, logits):
            return super().fold_and_write(fold, prepare, write, operands)
        assert fold.peak is not None
        assert write.from_summary is not None
        # Arithmetic on each row would break the chain. So for a row with no class to give 0, the
        # maximum starts at the lowest finite number, and the sum at the smallest positive one.
        info = jnp.finfo(accumulator_type(logits.dtype))
        tile = whole_tile(oriented(operands, self.axis), Math(finite=lambda x: x), self.axis)
        over_classes = partial(lax.reduce, dimensions=(logits.ndim + self.axis,))
        shift = over_classes(fold.peak(tile), info.min, lax.max)
        terms = fold.terms(tile, per_row(shift, self.axis))
        sums = {name: over_classes(x, info.tiny, lax.add) for name, x in terms.items()}
        summary = Summary(shift, sums)
        values = write.from_summary(tile, jax.tree.map(partial(per_row, axis=self.axis), summary))
        return summary, jnp.moveaxis(values.astype(write.dtype), self.axis, -1)

    def _chained_shortcut(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> Array | None:
        """The write's result, where a chain from the fold's shortcut is the quicker way to it."""
        logits = operands.wide["logits"]
        shortcut = self._shortcut(fold, logits)
        if shortcut is None or shortcut.values is None:
            return None
        fits = SHORT_ROW < logits.shape[-1] <= WIDEST_CHAINED_SHORTCUT
        if not (fits and self._rows_are_contiguous and write.dtype == jnp.float32):
            return None
        tile = whole_tile(operands, Math())
        sums = {name: x.sum(-1, keepdims=True) for name, x in shortcut.terms(tile, None).items()}
        attempt = shortcut.values(tile, sums)

        def redo() -> Array:
            row = prepare(self._reduce(fold, operands), operands.row, self.math)
            return XlaBackend.write(self, write, operands._replace(row=row))

        return _unless(jnp.isfinite(attempt[..., :1]), attempt, redo)

    def _masked_once(self, operands: Operands) -> Operands:
        """A mask takes a select, so it is applied once for all reductions, in the stored type."""
        present = presence(whole_tile(operands, Math(), self.axis))
        if present is None:
            return operands
        masked = {name: jnp.where(present, x, -jnp.inf) for name, x in logits_of(operands).items()}
        return without_mask(operands, masked)

    def _reduce(self, fold: Fold, operands: Operands, shift: Array | None = None) -> Summary:
        # Adding a view's zero keeps its mark from being dropped as unused.
        if fold.peak is not None:
            tile, _ = self._private_view(operands, None, fold.name)
            shift = self._over_classes(fold.peak(tile), lax.max, -jnp.inf) + tile.math.constant(0)

        def terms(index: int) -> tuple[Sums, Array]:
            tile, seen = self._private_view(operands, shift, f"{fold.name}:{index}")
            return fold.terms(tile, seen), tile.math.constant(0)

        first, sums = terms(0), {}
        # This is what a softmax's pullback falls back on. It has selects, so XLA would store it.
        guarded = fold.shortcut is not None and fold.peak is None
        if (len(first[0]) > 1 or guarded) and self._rows_are_contiguous:
            slices = partial(unrolled.over_slices, fold)
            return Summary(shift, blocks.by_rows(slices, operands, shift))
        for index, name in enumerate(first[0]):
            own, zero = terms(index) if index else first
            sums[name] = self._over_classes(own[name], lax.add, 0.0) + zero
        return Summary(shift, sums)

    def _private_view(
        self, operands: Operands, shift: Array | None, owner: str
    ) -> tuple[Tile, Array | None]:
        """The tile and the shift, in a form that XLA does not recognise in another owner's view."""
        dtype = accumulator_type(operands.wide["logits"].dtype)
        column = whole_tile(operands, Math(), self.axis).column.astype(dtype)
        # Equal barriers are merged, so each carries a zero that is paired with a number of its own.
        marked_zero = np.array([0, zlib.crc32(owner.encode())], dtype)
        operands, shift, column, marked_zero = lax.optimization_barrier(
            (operands, shift, column, marked_zero)
        )
        label, shift = jax.tree.map(partial(per_row, axis=self.axis), (operands.label, shift))
        tile = whole_tile(operands, without_selects(label, marked_zero[0]), self.axis)
        return tile._replace(column=column), shift

    def _over_classes(self, values: Array, combine: Callable[..., Array], identity: float) -> Array:
        axis, width = values.ndim + self.axis, values.shape[self.axis]
        if width > WIDEST_ROW:
            window = [WINDOW if index == axis else 1 for index in range(values.ndim)]
            padding = [(0, -width % size) for size in window]
            values = lax.reduce_window(values, identity, combine, window, window, padding)
            values = lax.optimization_barrier(values)
        return lax.reduce(values, np.array(identity, values.dtype), combine, (axis,))


def _unless[Result](held: Array, attempt: Result, redo: Callable[[], Result]) -> Result:
    """`attempt` in the rows where it `held`, so that their bits do not depend on the others."""

    def mend(state: tuple[Array, Result]) -> tuple[Array, Result]:
        return state[0] | True, jax.tree.map(partial(jnp.where, held), state[1], redo())

    # Unlike a cond, a loop passes the attempt on without copying it.
    return lax.while_loop(lambda state: ~state[0], mend, (everywhere(held), attempt))[1]


def _needs_flattening(write: Write, operands: Operands, narrowed: bool) -> bool:
    """Whether a write would be vectorised neither along its rows nor across them."""
    logits = operands.wide["logits"]
    width, short_arithmetic = logits.shape[-1], operands.label is not None
    if logits.size % 2:  # two threads would share the flat axis unevenly (see `blocks`)
        return False
    if host.has_avx512() and (narrowed or write.of_loss):  # it vectorises these across rows
        return False
    if narrowed:
        return width <= SHORTEST_ROW
    ragged = width < SHORT_ROW and width % unrolled.LANES != 0
    return not short_arithmetic and (width <= SHORTEST_ROW or ragged)


def _flattened(tile: Tile) -> Tile:
    """On one axis, along which any arithmetic is vectorised."""
    shape = tile.wide["logits"].shape

    def flat(x: Any) -> Any:
        return jnp.broadcast_to(x, shape).reshape(-1) if jnp.ndim(x) else x

    # Without the barrier, XLA would undo this.
    wide = lax.optimization_barrier(jax.tree.map(flat, tile.wide))
    return Tile(
        wide, jax.tree.map(flat, tile.row), flat(tile.column), flat(tile.is_label), tile.math
    )


def _is_small(logits: Array) -> bool:
    """A size that `jax.export` has left open counts as small."""
    return jax.export.is_symbolic_dim(logits.size) or logits.size < FEWEST_ELEMENTS
