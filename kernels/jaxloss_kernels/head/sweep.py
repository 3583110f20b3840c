"""What every loop of the fused head starts from, and its passes over one chunk of rows."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head.chunks import Chunks
from jaxloss_kernels.head.float16 import float16_gain
from jaxloss_kernels.head.plan import TilePlan
from jaxloss_kernels.head.projection import ClassTile, Projection, scan_tiles
from jaxloss_kernels.operands import Wide, any_in_row, for_entries
from jaxloss_kernels.source import Arrays, Job, Names, Seeds
from jaxloss_kernels.tiles import Fold, Math, Row, Summary, merge_stacked


class Setup(NamedTuple):
    """The dictionaries are keyed by the wide operand that they make: `logits`, maybe `teacher`."""

    job: Job
    plan: TilePlan
    projections: dict[str, Projection]
    hidden: dict[str, Array]

    @property
    def student(self) -> Projection:
        return self.projections["logits"]

    @property
    def operand_type(self) -> DTypeLike:
        return self.student.operand_type(self.hidden["logits"])

    def chunks(self) -> Chunks:
        return Chunks(self.job.row["counted"] != 0, self.plan.rows)

    def class_axes(self, wanted: Collection[str]) -> dict[str, int]:
        """Of the wanted gradients that are sums over the rows."""
        axes = {"head": self.student.class_axis, "bias": 0}
        return {name: axis for name, axis in axes.items() if name in wanted}

    def row_zeros(self, wanted: Collection[str], states: tuple[int, ...]) -> Arrays:
        """For the wanted gradients that are sums over the classes, given the states' shape."""
        shapes = dict.fromkeys(self.job.row, states[:-1]) | {"hidden": states}
        like, dtype = self.hidden["logits"], self.student.dtype
        return {
            name: jnp.zeros_like(like, dtype, shapes[name]) for name in shapes if name in wanted
        }

    def with_coefficients(self, measured: Measured, row: Row, cotangents: Row) -> Row:
        """The row for its gradient tiles. In float16 they are multiplied by its `gain`."""
        objective = self.job.objective
        found = row | objective.coefficients(measured, row, cotangents, Math())
        if self.operand_type != jnp.float16:
            return found
        gain = float16_gain(objective.gradient_bound(found))
        raised = {n: x * for_entries({"gain": gain}, x)["gain"] for n, x in cotangents.items()}
        return row | objective.coefficients(measured, row, raised, Math()) | {"gain": gain}


def have_cotangents(cotangents: Row, row: Row) -> Array:
    """The rows that count, and have a cotangent that is not 0."""
    return any_in_row(row["counted"] != 0, (x != 0 for x in cotangents.values()))


class Ahead(NamedTuple):
    """A chunk that has been measured, and is ready for its gradient."""

    measured: Measured
    row: Row  # with the coefficients
    live: Array
    gradient: Array | None  # of its logits, if one pass gave that too


@dataclass
class Sweep:
    """The logits of one chunk of the `hidden` states, a tile of classes at a time."""

    setup: Setup
    hidden: dict[str, Array]
    kept: Wide = field(default_factory=dict)  # [tiles, rows, classes], from an earlier pass

    def logits(self, tile: ClassTile, row: Row, only: str | None = None) -> Wide:
        """`row` is as the tile sees it."""
        return {
            name: self.kept[name][tile.number]
            if name in self.kept
            else projection.logits(self.hidden[name], tile, row.get("exclude"))
            for name, projection in self.setup.projections.items()
            if only in (None, name)
        }

    def measure_ahead(self, row: Row, seeds: Seeds) -> Ahead:
        setup, weights, gradient = self.setup, seeds.rows["weights"], None
        (engine, objective, _, _), classes = setup.job, setup.student.classes
        one_pass = engine.backend.one_pass and objective.single_fold() and seeds.through is None
        if one_pass and setup.plan.classes == classes and setup.operand_type != jnp.float16:
            wide = self.logits(ClassTile(0, 0, classes, None), row)
            self.kept = {name: x[None] for name, x in wide.items()}
            measured, gradient = engine.measure_with_gradient(
                objective, wide, row, weights, setup.operand_type
            )
        else:
            measured = objective.measure(self.fold, row)
        cotangents = {"loss": weights}
        if seeds.through is not None:
            cotangents = seeds.through(objective.outputs(measured, row), row, seeds.rows)
        live = have_cotangents(cotangents, row)
        return Ahead(measured, setup.with_coefficients(measured, row, cotangents), live, gradient)

    def parts(
        self, states: Array, tile: ClassTile, row: Row, wanted: Names, gradient: Array | None = None
    ) -> Arrays:
        """The `gradient` of a tile's logits, and what it adds to the `wanted` ones."""
        (engine, objective, _, _), wide = self.setup.job, self.logits(tile, row)
        if gradient is None:
            gradient = engine.gradient(objective, wide, row, self.setup.operand_type)
        options = engine.option_gradients(objective, wide, row, wanted)
        if "gain" in row:
            options = {name: x / row["gain"] for name, x in options.items()}
        return (
            {"logits": gradient}
            | options
            | self.setup.student.gradients(states, tile, row, gradient, wanted)
        )

    def fold(self, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """A `FoldClasses`."""
        engine, plan = self.setup.job.engine, self.setup.plan

        def step(_: None, tile: ClassTile) -> tuple[None, Any]:
            seen = tile.view(row)
            wide = self.logits(tile, seen, only)
            summary = engine.fold_piece(wide, fold, seen, only)
            fresh = {name: x for name, x in wide.items() if name not in self.kept}
            return None, (summary, fresh if plan.keep else {})

        _, (parts, fresh) = scan_tiles(step, None, self.setup.student.classes, plan.classes)
        self.kept |= fresh
        return engine.joined(fold, merge_stacked(fold, parts, row, Math()), row)
