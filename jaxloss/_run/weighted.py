"""The weighted row losses and their sums."""

from dataclasses import dataclass

from jax import Array

from jaxloss._run.rules import Pipeline, row_outputs
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.source import Arrays
from jaxloss_kernels.tiles import Row

Point = tuple[Arrays, Row, Arrays]
"""The source's arrays, the row, and the `weights` with whatever a row function reads."""
Scores = tuple[Array, Row, Measured]
"""The weighted losses or their sums, the objective's outputs, and its measurements."""


@dataclass(frozen=True)
class Weighted:
    pipeline: Pipeline
    sums: tuple[int, ...] | None  # their shape: (), or that of `vmap`s; None if nothing is summed

    def summed(self, weighted: Array) -> Array:
        if self.sums is None:
            return weighted
        return weighted.sum(range(len(self.sums), weighted.ndim))

    def total(self, outputs: Row, row: Row, outer: Arrays) -> Array:
        return self.summed(self.pipeline.weighted_losses(outputs, row, outer))


def lazily(how: Weighted, point: Point) -> Scores:
    """With gradients that are made in the backward pass."""
    arrays, row, outer = point
    outputs, measured, _ = row_outputs(how.pipeline, frozenset(), arrays, row, None, None)
    return how.total(outputs, row, outer), outputs, measured
