"""The weighted row losses and their sums."""

from dataclasses import dataclass

from jax import Array

from jaxloss._run.rules import Pipeline, row_outputs
from jaxloss._run.weights import weigh
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.source import Arrays
from jaxloss_kernels.tiles import Row

Point = tuple[Arrays, Row, Array]
"""The source's arrays, the row and the weights."""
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

    def total(self, losses: Array, weights: Array) -> Array:
        return self.summed(weigh(losses, weights, weights == 0))


def lazily(how: Weighted, point: Point) -> Scores:
    """With gradients that are made in the backward pass."""
    arrays, row, weights = point
    outputs, measured, _ = row_outputs(how.pipeline, frozenset(), arrays, row, None)
    return how.total(outputs["loss"], weights), outputs, measured
