"""What every loop of the fused head starts from."""

from typing import NamedTuple

from jax import Array

from jaxloss_kernels.head.chunks import Chunks
from jaxloss_kernels.head.plan import Plan
from jaxloss_kernels.head.projection import Projection
from jaxloss_kernels.head.sweep import Sweep
from jaxloss_kernels.source import Job


class Setup(NamedTuple):
    """The dictionaries are keyed by the wide operand that they make: `logits`, maybe `teacher`."""

    job: Job
    plan: Plan
    projections: dict[str, Projection]
    hidden: dict[str, Array]

    @property
    def student(self) -> Projection:
        return self.projections["logits"]

    def chunks(self) -> Chunks:
        return Chunks(self.job.row["counted"] != 0, self.plan.rows)

    def sweep(self, hidden: dict[str, Array]) -> Sweep:
        """Over one chunk of the hidden states."""
        return Sweep(self.job.engine, self.plan, self.projections, hidden)
