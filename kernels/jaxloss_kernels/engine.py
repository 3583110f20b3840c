"""Runs passes on a piece of each row: a class tile of the head, or one device's classes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxloss_kernels import columns
from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.operands import Wide, for_entries, operands_of
from jaxloss_kernels.rounding import pinned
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


class ClassShards(Protocol):
    """The devices that hold a row's other classes."""

    def merge(self, fold: Fold, summary: Summary, row: Row) -> Summary: ...

    def gathered(self, own: Any) -> Any:
        """Each leaf of every shard, on a new first axis."""


@dataclass(frozen=True)
class Engine:
    """A back end, and how to join its results with those of devices that hold other classes."""

    backend: Backend
    shards: ClassShards | None = None
    automatic: bool = False  # whether the compiler may have split the arrays, in unknown ways
    split_head: bool = False  # whether a head may be among those

    def _label_terms(self, fold: Fold, operands: Operands) -> Sums:
        terms = self.backend.pick(fold, operands)
        # XLA would gather again after the kernel, and copy logits that it could have overwritten.
        return jax.lax.optimization_barrier(terms) if self.backend.one_pass else terms

    def fold_piece(self, wide: Wide, fold: Fold, row: Row, only: str | None = None) -> Summary:
        operands = operands_of(wide, row, only)
        with jax.named_scope(f"fold_{fold.name}"):
            shift, sums = self.backend.fold(fold, operands)
            picked = self._label_terms(fold, operands) | _listed_terms(fold, operands.wide, row)
            return Summary(shift, sums | picked)

    def joined(self, fold: Fold, summary: Summary, row: Row) -> Summary:
        """The summary of whole rows, from that of this device's classes."""
        return summary if self.shards is None else self.shards.merge(fold, summary, row)

    def fold(self, wide: Wide, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """With `wide` bound, this is a `FoldClasses`."""
        return self.joined(fold, self.fold_piece(wide, fold, row, only), row)

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, wide: Wide, row: Row
    ) -> tuple[Summary, Array]:
        if self.shards is not None:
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
        """`row` includes the objective's coefficients, and its `patch` for the listed columns."""
        found = self.backend.write(_gradient_write(objective, wide, dtype), operands_of(wide, row))
        return columns.written(found, row["listed"], row["patch"]) if "patch" in row else found

    def option_gradients(
        self, objective: Objective, wide: Wide, row: Row, wanted: Collection[str]
    ) -> Sums:
        """Each row's part, from these classes, for the `wanted` entries of `row`."""
        names = sorted(row.keys() & wanted)

        def terms(tile: Tile, _: None) -> Sums:
            found = objective.option_terms(tile)
            return {name: found[name] for name in names}

        sums = self.fold_piece(wide, Fold("options", terms), row).sums if names else {}
        if "patch" not in row:
            return sums
        here = columns.are_inside(row["listed"], wide["logits"].shape[-1])
        return {n: x + jnp.where(here, row[f"patch_{n}"], 0).sum(-1) for n, x in sums.items()}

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


def _listed_terms(fold: Fold, wide: Wide, row: Row) -> Sums:
    if fold.at_listed is None:
        return {}
    listed = row["listed"]
    picked = {name: columns.read(values, listed) for name, values in wide.items()}
    picked["logits"] = pinned(picked["logits"])
    terms = fold.at_listed(Tile(picked, for_entries(row, listed), listed, True, Math()))
    here = columns.are_inside(listed, wide["logits"].shape[-1])
    return {name: jnp.where(here, x, 0) for name, x in terms.items()}


def _gradient_write(objective: Objective, wide: Wide, dtype: DTypeLike) -> Write:
    replaces = "logits" if wide["logits"].dtype == dtype else None
    return Write(objective.gradient, dtype, replaces, of_loss=True)
