"""What every loop of the fused head starts from, and its passes over one chunk of rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array

from jaxloss_kernels.head.chunks import Chunks
from jaxloss_kernels.head.plan import TilePlan
from jaxloss_kernels.head.projection import ClassTile, Projection, scan_tiles
from jaxloss_kernels.operands import Wide, operands_of
from jaxloss_kernels.source import Job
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

    def chunks(self) -> Chunks:
        return Chunks(self.job.row["counted"] != 0, self.plan.rows)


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
