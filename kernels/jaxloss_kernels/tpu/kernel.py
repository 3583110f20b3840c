"""The kernel, as one step of the grid runs it: a block, strip by strip and tile by tile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxloss_kernels.elementary import polynomial_log1p
from jaxloss_kernels.pallas.row_pass import RowPass
from jaxloss_kernels.tiles import Fold, Math, Operands, Row, Summary, Tile, Write, lowest, merge
from jaxloss_kernels.tpu.columns import pack, unpack
from jaxloss_kernels.tpu.plan import BlockPlan

Ref = Any

_MATH = Math(log1p=polynomial_log1p)


class Strip(NamedTuple):
    """A tile's height of a block's rows."""

    wide: dict[str, Ref]
    rows: Any  # their index in the block
    row: Row
    label: Array | None
    first_column: Array | int  # of the block


@dataclass(frozen=True, eq=False)
class BlockKernel:
    """Rows past the array's end hold anything. They never mix with others, and are not stored."""

    row_pass: RowPass
    plan: BlockPlan
    operand_types: Operands
    summary_type: Summary | None

    def __call__(self, inputs: tuple[dict[str, Ref], Ref], outputs: dict[str, Ref]) -> None:
        row_pass, plan, (wide, per_row) = self.row_pass, self.plan, inputs
        first_column = pl.program_id(1) * plan.block[1] if plan.grid[1] > 1 else 0

        def run_strip(rows: Any, _: Any, __: None) -> None:
            row, label = unpack(per_row[rows], self.operand_types[1:])
            strip = Strip(wide, rows, row, label, first_column)
            if row_pass.fold is not None:
                summary = self._fold(row_pass.fold, strip, outputs["summary"])
                if row_pass.prepare is not None:
                    strip = strip._replace(row=row_pass.prepare(summary, strip.row, _MATH))
            if row_pass.write is not None:
                self._write(row_pass.write, strip, outputs["result"])

        self._along(0, run_strip, None)

    def _along[Carry](
        self, axis: int, visit: Callable[[Any, Any, Carry], Carry], carry: Carry
    ) -> Carry:
        """Calls `visit(index, start, carry)` for each tile along an axis of the block."""
        size = self.plan.tile[axis]
        if size == self.plan.block[axis]:
            return visit(slice(None), 0, carry)

        def step(number: Array, carry: Carry) -> Carry:
            start = pl.multiple_of(number * size, size)
            return visit(pl.ds(start, size), start, carry)

        return lax.fori_loop(0, self.plan.block[axis] // size, step, carry)

    def _load(self, name: str, strip: Strip, columns: Any) -> Array:
        ref = strip.wide[name]
        index = (
            slice(None) if size == 1 else part
            for size, part in zip(ref.shape, (strip.rows, columns), strict=True)
        )
        values = ref[tuple(index)]
        if self.operand_types.wide[name].dtype != jnp.bool_:
            return values
        return jnp.broadcast_to(values.astype(jnp.int32), self.plan.tile) != 0

    def _tile(self, strip: Strip, columns: Any, start: Array | int) -> Tile:
        wide = {name: self._load(name, strip, columns) for name in strip.wide}
        column = lax.broadcasted_iota(jnp.int32, self.plan.tile, 1) + (strip.first_column + start)
        is_label = False if strip.label is None else column == strip.label
        return Tile(wide, strip.row, column, is_label, _MATH)

    def _without_padding(self, tile: Tile, values: Array, identity: float) -> Array:
        classes = self.operand_types.wide["logits"].shape[1]
        values = jnp.broadcast_to(values, self.plan.tile)
        if classes == self.plan.grid[1] * self.plan.block[1]:
            return values
        return jnp.where(tile.column < classes, values, identity)

    def _summarise(self, fold: Fold, tile: Tile) -> Summary:
        shift = None
        if fold.peak is not None:
            peak = fold.peak(tile)
            shift = self._without_padding(tile, peak, lowest(peak.dtype)).max(1, keepdims=True)
        terms = fold.terms(tile, shift).items()
        sums = {name: self._without_padding(tile, x, 0).sum(1, keepdims=True) for name, x in terms}
        return Summary(shift, sums)

    def _earlier(self, strip: Strip, stored: Ref) -> Summary:
        """The summary of the blocks to the left, which waits in the output's block."""
        assert self.summary_type is not None
        shape, (shift, sums) = (self.plan.tile[0], 1), self.summary_type
        empty = Summary(
            jax.tree.map(lambda kind: jnp.full(shape, lowest(kind.dtype), kind.dtype), shift),
            {name: jnp.zeros(shape, kind.dtype) for name, kind in sums.items()},
        )
        if self.plan.grid[1] == 1:
            return empty

        @pl.when(strip.first_column == 0)
        def _() -> None:
            stored[strip.rows] = pack(empty, shape[0])

        return unpack(stored[strip.rows], empty)

    def _fold(self, fold: Fold, strip: Strip, stored: Ref) -> Summary:
        def absorb(columns: Any, start: Array | int, earlier: Summary | None) -> Summary:
            summary = self._summarise(fold, self._tile(strip, columns, start))
            return summary if earlier is None else merge(fold, earlier, summary, strip.row, _MATH)

        is_one_tile = self.plan.tile[1] == self.operand_types.wide["logits"].shape[1]
        summary: Any = self._along(1, absorb, None if is_one_tile else self._earlier(strip, stored))
        stored[strip.rows] = pack(summary, self.plan.tile[0])
        return summary

    def _write(self, write: Write, strip: Strip, result: Ref) -> None:
        def store(columns: Any, start: Array | int, _: None) -> None:
            values = jnp.broadcast_to(
                write.values(self._tile(strip, columns, start)), self.plan.tile
            )
            result[strip.rows, columns] = values.astype(result.dtype)

        self._along(1, store, None)
