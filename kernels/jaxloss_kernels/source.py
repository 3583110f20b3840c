"""Where an objective's logits come from: an array that the caller holds, or the fused head."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from jax import Array

from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.differentiable import cleaned
from jaxloss_kernels.engine import Engine, operands_of
from jaxloss_kernels.tiles import Math, Row

Arrays = dict[str, Array]
Names = frozenset[str]


class Job(NamedTuple):
    """One device's share of a call. Entries of `row` have the rows' shape or are scalars."""

    engine: Engine
    objective: Objective
    arrays: Arrays
    row: Row


class Source(Protocol):
    @property
    def trained(self) -> Names:
        """The arrays that have a hand-written gradient."""

    def measure(self, job: Job) -> Measured:
        """Rows that are not `counted` may be skipped."""

    def measure_plainly(self, job: Job) -> Measured:
        """`measure` for the XLA back end, in a form that JAX can differentiate to any order."""

    def pullback(
        self, job: Job, measured: Measured, cotangents: tuple[Array, ...], wanted: Names
    ) -> Arrays:
        """The gradients of the `wanted` arrays."""

    def measure_with_gradients(
        self, job: Job, weights: Array, wanted: Names
    ) -> tuple[Measured, Arrays]:
        """`measure`, and the gradients of the weighted sum of the objective's one output."""


@dataclass(frozen=True)
class Logits:
    """The arrays are the wide operands themselves."""

    trained: Names = frozenset({"logits"})

    def measure(self, job: Job) -> Measured:
        return job.objective.measure(partial(job.engine.fold, job.arrays), job.row)

    def measure_plainly(self, job: Job) -> Measured:
        wide, row, _ = cleaned(operands_of(job.arrays, job.row))
        return self.measure(job._replace(arrays=wide, row=row))

    def pullback(
        self, job: Job, measured: Measured, cotangents: tuple[Array, ...], wanted: Names
    ) -> Arrays:
        engine, objective, wide, row = job
        row = row | objective.coefficients(measured, row, cotangents, Math())
        return {"logits": engine.gradient(objective, wide, row, wide["logits"].dtype)}

    def measure_with_gradients(
        self, job: Job, weights: Array, wanted: Names
    ) -> tuple[Measured, Arrays]:
        engine, objective, wide, row = job
        dtype = wide["logits"].dtype
        measured, gradient = engine.measure_with_gradient(objective, wide, row, weights, dtype)
        return measured, {"logits": gradient}
