"""The three passes of a back end, as calls of the one kernel."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxloss_kernels.gpu.kernel import Job
from jaxloss_kernels.tiles import Fold, Operands, Prepare, Summary, Write


@dataclass(frozen=True)
class GpuBackend:
    """Takes `[rows, classes]` operands. With `interpret`, the kernel runs on any platform."""

    interpret: bool = False

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        return self._run(Job(fold=fold), operands)[0]

    def write(self, write: Write, operands: Operands) -> Array:
        return self._run(Job(write=write), operands)[1]

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        return self._run(Job(fold, prepare, write), operands)

    def _run(self, job: Job, operands: Operands) -> tuple[Any, Any]:
        # Mosaic is slow to import, and old versions of JAX lack parts of it.
        from jaxloss_kernels.gpu.batching import run

        return run(job, operands, self.interpret)
