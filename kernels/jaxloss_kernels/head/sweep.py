"""What every loop of the fused head starts from, and its passes over one chunk of rows."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head.chunks import Chunks
from jaxloss_kernels.head.float16 import float16_gain, gain_of
from jaxloss_kernels.head.plan import TilePlan
from jaxloss_kernels.head.projection import ClassTile, Projection, scan_tiles
from jaxloss_kernels.operands import Wide, operands_of
from jaxloss_kernels.source import Arrays, Job, Names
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
        raised = {name: cotangent * gain for name, cotangent in cotangents.items()}
        return row | objective.coefficients(measured, row, raised, Math()) | {"gain": gain}


@dataclass
class Sweep:
    """The logits of one chunk of the `hidden` states, a tile of classes at a time."""

    setup: Setup
    hidden: dict[str, Array]
    kept: Wide = field(default_factory=dict)  # [tiles, rows, classes], from an earlier pass

    def logits(self, tile: ClassTile, only: str | None = None) -> Wide:
        return {
            name: self.kept[name][tile.number]
            if name in self.kept
            else projection.logits(self.hidden[name], tile)
            for name, projection in self.setup.projections.items()
            if only in (None, name)
        }

    def measure_ahead(self, row: Row, weights: Array) -> tuple[Measured, Row, Array | None]:
        """With the row for the gradient tiles, and the whole gradient if one pass gave that too."""
        setup, gradient = self.setup, None
        (engine, objective, _, _), classes = setup.job, setup.student.classes
        one_pass = engine.backend.one_pass and objective.single_fold() is not None
        if one_pass and setup.plan.classes == classes and setup.operand_type != jnp.float16:
            wide = self.logits(ClassTile(0, 0, classes, None))
            self.kept = {name: x[None] for name, x in wide.items()}
            measured, gradient = engine.measure_with_gradient(
                objective, wide, row, weights, setup.operand_type
            )
        else:
            measured = objective.measure(self.fold, row)
        return measured, setup.with_coefficients(measured, row, {"loss": weights}), gradient

    def parts(
        self, states: Array, tile: ClassTile, row: Row, wanted: Names, gradient: Array | None = None
    ) -> Arrays:
        """The `gradient` of a tile's logits, and what it adds to the `wanted` ones."""
        (engine, objective, _, _), wide = self.setup.job, self.logits(tile)
        if gradient is None:
            gradient = engine.gradient(objective, wide, row, self.setup.operand_type)
        options = engine.option_gradients(objective, wide, row, wanted)
        if "gain" in row:
            options = {name: x / gain_of(row) for name, x in options.items()}
        return (
            {"logits": gradient}
            | options
            | self.setup.student.gradients(states, tile, row, gradient, wanted)
        )

    def fold(self, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """A `FoldClasses`."""
        engine, plan = self.setup.job.engine, self.setup.plan

        def step(_: None, tile: ClassTile) -> tuple[None, Any]:
            wide = self.logits(tile, only)
            summary = engine.fold_piece(fold, operands_of(wide, tile.view(row), only))
            fresh = {name: x for name, x in wide.items() if name not in self.kept}
            return None, (summary, fresh if plan.keep else {})

        _, (parts, fresh) = scan_tiles(step, None, self.setup.student.classes, plan.classes)
        self.kept |= fresh
        return engine.joined(fold, merge_stacked(fold, parts, row, Math()), row)
