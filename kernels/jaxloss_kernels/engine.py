"""Runs passes on a piece of each row: a class tile of the head, or one device's classes."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.tiles import (
    Backend,
    Fold,
    Math,
    Operands,
    Prepare,
    Row,
    Summary,
    Sums,
    Write,
)

Wide = dict[str, Array]
MergeShards = Callable[[Fold, Summary, Row], Summary]


def from_column(row: Row, start: Array | int) -> Row:
    """The row as seen by a piece whose first class is `start`."""
    moved = {name: row[name] - start for name in ("label", "num_classes") if name in row}
    if "first_column" in row:
        moved["first_column"] = row["first_column"] + start
    return row | moved


def operands_of(wide: Wide, row: Row, only: str | None = None) -> Operands:
    """See `FoldClasses` for `only`."""
    if only is not None:
        wide = {"logits": wide[only]} | {name: wide[name] for name in wide.keys() & {"where"}}
    return Operands(wide, row, row.get("label"))


@dataclass(frozen=True)
class Engine:
    """A back end, and how to join its results with those of devices that hold other classes."""

    backend: Backend
    merge_shards: MergeShards | None = None
    on_cpu: bool = False
    one_pass: bool = False  # whether reading a row once for value and gradient pays

    def _label_terms(self, fold: Fold, operands: Operands) -> Sums:
        terms = self.backend.pick(fold, operands)
        # XLA would gather again after the kernel, and copy logits that it could have overwritten.
        return jax.lax.optimization_barrier(terms) if self.one_pass else terms

    def fold_piece(self, fold: Fold, operands: Operands) -> Summary:
        shift, sums = self.backend.fold(fold, operands)
        return Summary(shift, sums | self._label_terms(fold, operands))

    def joined(self, fold: Fold, summary: Summary, row: Row) -> Summary:
        """The summary of whole rows, from that of this device's classes."""
        return summary if self.merge_shards is None else self.merge_shards(fold, summary, row)

    def fold(self, wide: Wide, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """With `wide` bound, this is a `FoldClasses`."""
        return self.joined(fold, self.fold_piece(fold, operands_of(wide, row, only)), row)

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, wide: Wide, row: Row
    ) -> tuple[Summary, Array]:
        if self.merge_shards is not None:
            summary = self.fold(wide, fold, row)
            prepared = operands_of(wide, prepare(summary, row, Math()))
            return summary, self.backend.write(write, prepared)
        picked = self._label_terms(fold, operands_of(wide, row))

        def prepare_with_label(summary: Summary, row: Row, math: Math) -> Row:
            sums = summary.sums | {name: row[name] for name in picked}
            return prepare(Summary(summary.shift, sums), row, math)

        operands = operands_of(wide, row | picked)
        (shift, sums), out = self.backend.fold_and_write(fold, prepare_with_label, write, operands)
        return Summary(shift, sums | picked), out

    def gradient(self, objective: Objective, wide: Wide, row: Row, dtype: DTypeLike) -> Array:
        """`row` includes the objective's coefficients."""
        return self.backend.write(_gradient_write(objective, wide, dtype), operands_of(wide, row))

    def measure_with_gradient(
        self, objective: Objective, wide: Wide, row: Row, weights: Array, dtype: DTypeLike
    ) -> tuple[Measured, Array]:
        """One pass for an objective with a single fold; `weights` are its output's cotangents."""
        single_fold = objective.single_fold()
        assert single_fold is not None

        def prepare(summary: Summary, row: Row, math: Math) -> Row:
            return row | objective.coefficients({"summary": summary}, row, (row["weight"],), math)

        write = _gradient_write(objective, wide, dtype)
        summary, gradient = self.fold_and_write(
            single_fold, prepare, write, wide, row | {"weight": weights}
        )

        def fold_classes(fold: Fold, row: Row, only: str | None = None) -> Summary:
            return summary if fold == single_fold else self.fold(wide, fold, row, only)

        return objective.measure(fold_classes, row), gradient


def _gradient_write(objective: Objective, wide: Wide, dtype: DTypeLike) -> Write:
    return Write(objective.gradient, dtype, "logits" if wide["logits"].dtype == dtype else None)
