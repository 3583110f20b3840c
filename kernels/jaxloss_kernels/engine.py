"""Runs passes on a piece of each row: a class tile of the head, or one device's classes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.operands import Wide, operands_of
from jaxloss_kernels.tiles import (
    Backend,
    Fold,
    Math,
    Operands,
    Prepare,
    Row,
    Summary,
    Sums,
    Tile,
    Write,
)

MergeShards = Callable[[Fold, Summary, Row], Summary]


@dataclass(frozen=True)
class Engine:
    """A back end, and how to join its results with those of devices that hold other classes."""

    backend: Backend
    merge_shards: MergeShards | None = None
    automatic: bool = False  # whether the compiler may have split the arrays, in unknown ways
    split_head: bool = False  # whether a head may be among those

    def _label_terms(self, fold: Fold, operands: Operands) -> Sums:
        terms = self.backend.pick(fold, operands)
        # XLA would gather again after the kernel, and copy logits that it could have overwritten.
        return jax.lax.optimization_barrier(terms) if self.backend.one_pass else terms

    def fold_piece(self, fold: Fold, operands: Operands) -> Summary:
        with jax.named_scope(f"fold_{fold.name}"):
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
            with jax.named_scope(f"write_after_{fold.name}"):
                return summary, self.backend.write(write, prepared)
        picked = self._label_terms(fold, operands_of(wide, row))

        def prepare_with_label(summary: Summary, row: Row, math: Math) -> Row:
            sums = summary.sums | {name: row[name] for name in picked}
            return prepare(Summary(summary.shift, sums), row, math)

        operands = operands_of(wide, row | picked)
        with jax.named_scope(f"fold_{fold.name}_and_write"):
            summary, out = self.backend.fold_and_write(fold, prepare_with_label, write, operands)
        return Summary(summary.shift, summary.sums | picked), out

    @jax.named_scope("write_gradient")
    def gradient(self, objective: Objective, wide: Wide, row: Row, dtype: DTypeLike) -> Array:
        """`row` includes the objective's coefficients."""
        return self.backend.write(_gradient_write(objective, wide, dtype), operands_of(wide, row))

    def option_gradients(
        self, objective: Objective, wide: Wide, row: Row, wanted: Collection[str]
    ) -> Sums:
        """Each row's part, from these classes, for the `wanted` entries of `row`."""
        names = sorted(row.keys() & wanted)

        def terms(tile: Tile, _: None) -> Sums:
            found = objective.option_terms(tile)
            return {name: found[name] for name in names}

        return self.fold_piece(Fold("options", terms), operands_of(wide, row)).sums if names else {}

    def measure_with_gradient(
        self, objective: Objective, wide: Wide, row: Row, weights: Array, dtype: DTypeLike
    ) -> tuple[Measured, Array]:
        """One pass for an objective with a single fold; `weights` are its output's cotangents."""
        single_fold = objective.single_fold()
        assert single_fold is not None

        def prepare(summary: Summary, row: Row, math: Math) -> Row:
            return row | objective.coefficients(
                Measured(summary, {}), row, {"loss": row["weight"]}, math
            )

        write = _gradient_write(objective, wide, dtype)
        summary, gradient = self.fold_and_write(
            single_fold, prepare, write, wide, row | {"weight": weights}
        )
        return objective.measure(partial(self.fold, wide), row, summary), gradient


def _gradient_write(objective: Objective, wide: Wide, dtype: DTypeLike) -> Write:
    return Write(objective.gradient, dtype, "logits" if wide["logits"].dtype == dtype else None)
