"""What a loss must say about itself to run on logits, in the fused head and across devices."""

from typing import Any, Protocol

from jax import Array

from jaxloss_kernels.tiles import Fold, Math, Row, Summary, Tile

Measured = dict[str, Any]
"""A pytree of per-row arrays: all that an objective keeps of its logits."""


class FoldClasses(Protocol):
    """Runs a fold over all of each row's classes, in however many tiles and shards they lie."""

    def __call__(self, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """With `only`, the fold sees just the mask and that wide operand, as its `logits`."""


class Objective(Protocol):
    """Differentiable per-row outputs. `row["counted"]` is 0 in rows whose outputs are 0."""

    def single_fold(self) -> Fold | None:
        """The fold whose summary is all that the gradient needs, if there is one."""

    def measure(self, fold_classes: FoldClasses, row: Row) -> Measured:
        """Reads the logits. The result of the single fold, if any, is kept as `summary`."""

    def outputs(self, measured: Measured, row: Row) -> tuple[Array, ...]:
        """Each row's results."""

    def coefficients(
        self, measured: Measured, row: Row, cotangents: tuple[Array, ...], math: Math
    ) -> Row:
        """The `Tile.row` that `gradient` needs, beyond `row` itself."""

    def gradient_bound(self, row: Row) -> Array:
        """What no entry of a row's gradient exceeds. `row` includes the coefficients."""

    def gradient(self, tile: Tile) -> Array:
        """The cotangent of a tile of raw logits."""
