"""Where an objective's logits come from: an array that the caller holds, or the fused head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.differentiable import cleaned
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.tiles import Math, Row, accumulator_type

Arrays = dict[str, Array]
Names = frozenset[str]


class Job(NamedTuple):
    """One device's share of a call."""

    engine: Engine
    objective: Objective
    arrays: Arrays
    row: Row


class Seeds(NamedTuple):
    """What the cotangents of an objective's outputs follow from, ahead of the backward pass."""

    rows: Arrays  # the `weights`, and whatever else `through` reads of each row
    # Of the outputs, the row and `rows`. With none, the weights are the loss's cotangents.
    through: Callable[[Row, Row, Arrays], Row] | None = None


class Source(Protocol):
    @property
    def tiled(self) -> bool:
        """Whether the logits come a tile at a time, from rows that are best on one axis."""

    @property
    def keeps_gradients(self) -> bool:
        """Whether making the gradients in the forward pass saves it making the logits twice."""

    @property
    def transposed(self) -> Names:
        """The heads that are `[classes, H]`."""

    @property
    def dtype(self) -> DTypeLike | None:
        """To which it casts the operands of its matmuls, if the caller has named one."""

    @property
    def chunk_size(self) -> int | None:
        """The most rows whose logits may exist at once, if the caller has named it."""

    def prepared(self, arrays: Arrays) -> tuple[Arrays, ShapeDtypeStruct]:
        """The arrays as the other methods take them, and the type of their logits."""

    def measure(self, job: Job) -> Measured:
        """Rows that are not `counted` may be skipped."""

    def plain_outputs(self, job: Job) -> Row:
        """The objective's outputs, in a form that JAX can differentiate to any order."""

    def pullback(self, job: Job, measured: Measured, cotangents: Row, wanted: Names) -> Arrays:
        """The gradients of the `wanted` arrays, and each row's part in those of such options."""

    def held_for(self, arrays: Arrays, wanted: Names) -> Names:
        """The gradients to make ahead. That of `logits` may stand in for larger ones."""

    def measure_ahead(self, job: Job, seeds: Seeds, wanted: Names) -> tuple[Measured, Arrays]:
        """`measure`, and what `pullback` gives for the cotangents that follow from the seeds."""

    def from_held(self, job: Job, found: Arrays, by: Array, wanted: Names) -> Arrays:
        """The gradients that one which was `found` ahead stood in for, times `by`."""


@dataclass(frozen=True)
class Logits:
    """The arrays are the wide operands themselves."""

    tiled = keeps_gradients = False
    dtype = chunk_size = None
    transposed: Names = frozenset()

    def prepared(self, arrays: Arrays) -> tuple[Arrays, ShapeDtypeStruct]:
        logits = arrays["logits"]
        if accumulator_type(*(x.dtype for x in arrays.values())) == jnp.float64:
            logits = logits.astype(jnp.float64)
        return arrays | {"logits": logits}, ShapeDtypeStruct(logits.shape, logits.dtype)

    def measure(self, job: Job) -> Measured:
        return job.objective.measure(partial(job.engine.fold, job.arrays), job.row)

    def plain_outputs(self, job: Job) -> Row:
        wide, row = cleaned(job.arrays, job.row)
        return job.objective.outputs(self.measure(job._replace(arrays=wide, row=row)), job.row)

    def pullback(self, job: Job, measured: Measured, cotangents: Row, wanted: Names) -> Arrays:
        engine, objective, wide, row = job
        row = row | objective.coefficients(measured, row, cotangents, Math())
        gradients = engine.option_gradients(objective, wide, row, wanted)
        if "logits" in wanted:
            gradients["logits"] = engine.gradient(objective, wide, row, wide["logits"].dtype)
        return gradients

    def held_for(self, arrays: Arrays, wanted: Names) -> Names:
        return wanted

    def measure_ahead(self, job: Job, seeds: Seeds, wanted: Names) -> tuple[Measured, Arrays]:
        engine, objective, wide, row = job
        dtype, weights = wide["logits"].dtype, seeds.rows["weights"]
        measured, gradient = engine.measure_with_gradient(objective, wide, row, weights, dtype)
        options = self.pullback(job, measured, {"loss": weights}, wanted - {"logits"})
        return measured, options | ({"logits": gradient} if "logits" in wanted else {})

    def from_held(self, job: Job, found: Arrays, by: Array, wanted: Names) -> Arrays:
        return {}
