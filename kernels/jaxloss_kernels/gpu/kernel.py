"""The kernel, as one thread runs it: fold its part of a row, merge with the others, write."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss_kernels.gpu.plan import ThreadPlan, ceil_div
from jaxloss_kernels.gpu.threads import WARP, Flag, Ref, Span, Threads
from jaxloss_kernels.pallas.row_pass import RowPass
from jaxloss_kernels.tiles import (
    Fold,
    Math,
    Operands,
    Row,
    Summary,
    Tile,
    Write,
    lowest,
    merge,
    restate,
)


class Memory(NamedTuple):
    """The kernel's references. Per-row arrays have the shape `[rows, 1]`, scalars `[1, 1]`."""

    operands: Operands
    summary: Summary | None
    result: Ref | None
    shelves: dict[str, Ref]  # shared memory for the wide operands that wait there
    board: Ref | None  # shared memory in which a row's warps post their summaries


class Piece(NamedTuple):
    """A span, and the wide operands' elements in it."""

    span: Span
    wide: dict[str, Array]


def _both(first: Flag, second: Flag) -> Flag:
    if first is True or second is True:
        return second if first is True else first
    return first & second


def _log1p(x: Array) -> Array:
    """Corrects the logarithm for the rounding of `1 + x`."""
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return jnp.log(rounded) + jnp.where(abs(lost) < 1, lost, 0)  # not at -1 or infinity


class RowKernel:
    """One thread's share of a row_pass."""

    def __init__(
        self, row_pass: RowPass, plan: ThreadPlan, threads: Threads, memory: Memory
    ) -> None:
        self.row_pass, self.plan, self.threads, self.memory = row_pass, plan, threads, memory
        self.math = Math(exp=threads.exp, log1p=_log1p, stop_gradient=lambda x: x)
        self.rows, self.classes = memory.operands.wide["logits"].shape

        team, thread = threads.position()
        lanes = np.int32(plan.lanes)
        self.row = team * plan.rows_per_team + lax.div(thread, lanes)
        self.lane = lax.rem(thread, lanes)
        self.has_row = self.row < self.rows if self.rows % plan.rows_per_team else True
        # How far past a boundary the row starts. Overflow leaves these low bits right.
        excess = self.classes % plan.alignment
        self.skew = (self.row * excess) & (plan.alignment - 1) if excess else 0

    def run(self) -> None:
        row_pass, plan, operands = self.row_pass, self.plan, self.memory.operands
        if plan.shelved:
            self._over_steps(self._prefetch, None)
        # These pieces stay in registers from the fold to the write.
        kept = [self._fetch(self._ends())] if self.classes % plan.length else []
        if plan.steps == 1:
            kept.append(self._fetch(self._middle(0)))
        row, self.label = jax.tree.map(self._load_scalar, (operands.row, operands.label))
        if plan.shelved:
            self.threads.await_prefetches()

        if row_pass.fold is not None:
            absorb = functools.partial(self._absorb, row_pass.fold, row)
            summary = self._merge_lanes(
                row_pass.fold, row, self._sweep(absorb, self._empty(), kept)
            )
            is_first = _both(self.has_row, self.lane == 0)
            for ref, scalar in zip(
                *map(jax.tree.leaves, (self.memory.summary, summary)), strict=True
            ):
                self.threads.store(ref, Span(self.row, [0], [is_first], 1), scalar)
            if row_pass.prepare is not None:
                row = row_pass.prepare(summary, row, self.math)
        if row_pass.write is not None:
            self._sweep(functools.partial(self._write, row_pass.write, row), None, kept)

    def _middle(self, step: Array | int) -> Span:
        """Whole, aligned runs. Neighbouring lanes take neighbouring runs."""
        plan = self.plan
        stride = plan.lanes * plan.length
        first = step * (plan.runs * stride) + self.lane * plan.length - self.skew
        starts, active = [], []
        for run in range(plan.runs):
            start, inside = first + run * stride, self.has_row
            if run == 0 and self.classes % plan.alignment:
                inside = _both(inside, start >= 0)
            if ((plan.steps - 1) * plan.runs + run + 1) * stride > self.classes:
                inside = _both(inside, start <= self.classes - plan.length)
            starts.append(start)
            active.append(inside)
        return Span(self.row, starts, active, plan.length)

    def _ends(self) -> Span:
        """The single elements before a row's first whole run and after its last."""
        length, lanes = self.plan.length, self.plan.lanes
        before = -self.skew & (length - 1)
        after = (self.skew + self.classes) & (length - 1)
        indices = [self.lane + run * lanes for run in range(ceil_div(2 * length - 2, lanes))]
        starts = [jnp.where(i < before, i, self.classes - 1 - (i - before)) for i in indices]
        return Span(self.row, starts, [_both(self.has_row, i < before + after) for i in indices], 1)

    def _load_scalar(self, ref: Ref) -> Array:
        row = self.row if ref.shape[0] > 1 else 0
        return self.threads.load(ref, Span(row, [0], [self.has_row], 1))

    def _load_wide(self, ref: Ref, span: Span) -> Array:
        if ref.shape == (self.rows, self.classes):
            return self.threads.load(ref, span)
        if ref.shape[1] == 1:
            return self._load_scalar(ref)
        # One row that serves all cannot share each one's alignment.
        return self.threads.load(ref, span._replace(row=0), self.classes % span.length == 0)

    def _fetch(self, span: Span, shelved_step: Array | None = None) -> Piece:
        wide = {
            name: self._load_wide(ref, span)
            if shelved_step is None or name not in self.memory.shelves
            else self.threads.recall(ref, self.memory.shelves[name], shelved_step)
            for name, ref in self.memory.operands.wide.items()
        }
        return Piece(span, wide)

    def _prefetch(self, step: Array, _: None) -> None:
        span = self._middle(step)
        for name, shelf in self.memory.shelves.items():
            self.threads.prefetch(self.memory.operands.wide[name], span, shelf, step)

    def _over_steps[Carry](self, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        return lax.fori_loop(np.int32(0), np.int32(self.plan.steps), body, carry)

    def _sweep[Carry](
        self, visit: Callable[[Carry, Piece], Carry], carry: Carry, kept: list[Piece]
    ) -> Carry:
        """Visit every piece of this thread's share of the row."""
        carry = functools.reduce(visit, kept, carry)
        if self.plan.steps == 1:
            return carry
        return self._over_steps(
            lambda step, carry: visit(carry, self._fetch(self._middle(step), step)), carry
        )

    def _tile(self, piece: Piece, row: Row) -> Tile:
        span, spread = piece.span, self.threads.spread
        places = self.threads.places(span)
        column = spread(span, [jnp.int32(start) for start in span.starts]) + places
        is_label: Flag = False
        if self.label is not None:
            # One subtraction per run, and then each element is compared with a constant.
            is_label = spread(span, [self.label - start for start in span.starts]) == places
        return Tile(piece.wide, row, column, is_label, self.math)

    def _empty(self) -> Any:
        """The summary of no class, or None if the thread has a piece in hand to start from."""
        if self.plan.steps == 1 or self.classes % self.plan.length:
            return None
        assert self.memory.summary is not None
        shift, sums = self.memory.summary
        # Made from the lane, so that a loop's carry has the same type before and after.
        nothing = self.lane * 0
        return Summary(
            jax.tree.map(lambda ref: nothing.astype(ref.dtype) + lowest(ref.dtype), shift),
            {name: nothing.astype(ref.dtype) for name, ref in sums.items()},
        )

    def _absorb(self, fold: Fold, row: Row, earlier: Summary | None, piece: Piece) -> Summary:
        """Each thread shifts by its own maximum, so no thread waits for another until the end."""
        tile, reduce = self._tile(piece, row), self.threads.reduce
        shift = None if fold.peak is None else reduce("max", piece.span, fold.peak(tile))
        if earlier is not None:
            shift = jax.tree.map(jnp.maximum, earlier.shift, shift)
        terms = fold.terms(tile, shift)
        sums = {name: reduce("sum", piece.span, term) for name, term in terms.items()}
        if earlier is not None:
            sums = jax.tree.map(jnp.add, restate(fold, earlier, shift, row, self.math), sums)
        return Summary(shift, sums)

    def _merge_lanes(self, fold: Fold, row: Row, summary: Summary) -> Summary:
        """Leave the whole row's summary in each of its threads."""
        summary = self._merge_in_warp(fold, row, summary, min(self.plan.lanes, WARP))
        if self.plan.warps_per_row <= 1:
            return summary
        scalars, structure = jax.tree.flatten(summary)
        exchanged = self.threads.exchange(scalars, self.memory.board)
        posted = [jax.tree.unflatten(structure, leaves) for leaves in exchanged]
        summary = functools.reduce(lambda a, b: merge(fold, a, b, row, self.math), posted)
        return self._merge_in_warp(fold, row, summary, min(self.plan.warps_per_row, WARP))

    def _merge_in_warp(self, fold: Fold, row: Row, summary: Summary, group: int) -> Summary:
        def across(combine: Callable[[Array, Array], Array], scalar: Array) -> Array:
            for level in range(group.bit_length() - 1):
                scalar = combine(scalar, self.threads.shuffle(scalar, 1 << level))
            return scalar

        if group == 1:
            return summary
        shift = jax.tree.map(functools.partial(across, jnp.maximum), summary.shift)
        sums = restate(fold, summary, shift, row, self.math)
        return Summary(shift, jax.tree.map(functools.partial(across, jnp.add), sums))

    def _write(self, write: Write, row: Row, _: None, piece: Piece) -> None:
        values = write.values(self._tile(piece, row))
        self.threads.store(self.memory.result, piece.span, values.astype(write.dtype))
