"""What a loss must say about itself to run on logits, in the fused head and across devices."""

from typing import NamedTuple, Protocol

from jax import Array

from jaxloss_kernels.tiles import Fold, Math, Row, Summary, Sums, Tile


class Measured(NamedTuple):
    """All that an objective keeps of its logits."""

    summary: Summary  # of the fold from which the loss follows
    figures: Row  # what its other folds found


class FoldClasses(Protocol):
    """Runs a fold over all of each row's classes, in however many tiles and shards they lie."""

    def __call__(self, fold: Fold, row: Row, only: str | None = None) -> Summary:
        """With `only`, the fold sees just the mask and that wide operand, as its `logits`."""


class Objective(Protocol):
    """Differentiable per-row outputs. `row["counted"]` is 0 in rows whose outputs are 0."""

    @property
    def name(self) -> str:
        """The kind of call, for the choice of a back end."""

    @property
    def statistics(self) -> bool:
        """Whether its outputs and measured figures include those of `RowStats`."""

    @property
    def finds_classes(self) -> bool:
        """Whether it gives class ids, and so needs the row's `first_column`."""

    @property
    def judges_targets(self) -> bool:
        """Whether only `target_sums` can tell which rows are valid, and so how they weigh."""

    def target_sums(self, measured: Measured) -> tuple[Array, Array] | None:
        """Each row's target mass and its negative part, or None for class ids."""

    def single_fold(self) -> Fold | None:
        """The fold whose summary is all that the gradient needs, if there is one."""

    def measure(
        self, fold_classes: FoldClasses, row: Row, summary: Summary | None = None
    ) -> Measured:
        """Reads the logits. `summary` is the single fold's result, if that is known already."""

    def outputs(self, measured: Measured, row: Row) -> Row:
        """Each row's `loss` if it has one, and any other results."""

    def coefficients(self, measured: Measured, row: Row, cotangents: Row, math: Math) -> Row:
        """What `gradient` needs beyond `row`. Outputs that nothing reads have no cotangent."""

    def gradient_bound(self, row: Row) -> Array:
        """What no entry of a row's gradient exceeds. `row` includes the coefficients."""

    def gradient(self, tile: Tile) -> Array:
        """The cotangent of a tile of raw logits."""

    def option_terms(self, tile: Tile) -> Sums:
        """What sums to each row's part in the gradients of `temperature` and `softcap`."""
