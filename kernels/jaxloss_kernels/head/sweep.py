"""Passes over one chunk of rows, a tile of classes at a time."""

from dataclasses import dataclass, field
from typing import Any

from jax import Array

from jaxloss_kernels.engine import Engine, Wide, operands_of
from jaxloss_kernels.head.plan import Plan
from jaxloss_kernels.head.projection import ClassTile, Projection, scan_tiles
from jaxloss_kernels.tiles import Fold, Math, Row, Summary, merge_stacked


@dataclass
class Sweep:
    """The logits of a chunk. Both dictionaries are keyed by the wide operand that they make."""

    engine: Engine
    plan: Plan
    projections: dict[str, Projection]
    hidden: dict[str, Array]
    kept: Wide = field(default_factory=dict)  # [tiles, rows, classes], from an earlier pass

    def logits(self, tile: ClassTile, only: str | None = None) -> Wide:
        return {
            name: self.kept[name][tile.number]
            if name in self.kept
            else projection.logits(self.hidden[name], tile)
            for name, projection in self.projections.items()
            if only in (None, name)
        }

    def fold(self, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """A `FoldClasses`."""

        def step(_: None, tile: ClassTile) -> tuple[None, Any]:
            wide = self.logits(tile, only)
            summary = self.engine.fold_piece(fold, operands_of(wide, tile.view(row), only))
            fresh = {name: x for name, x in wide.items() if name not in self.kept}
            return None, (summary, fresh if self.plan.keep else {})

        classes = self.projections["logits"].classes
        _, (parts, fresh) = scan_tiles(step, None, classes, self.plan.classes)
        self.kept |= fresh
        return self.engine.joined(fold, merge_stacked(fold, parts, row, Math()), row)
