"""The fused head as a source of logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head import backward, forward
from jaxloss_kernels.head.alignment import cropped, pad_classes
from jaxloss_kernels.head.plan import SMALLEST_CHUNK, plan_tiles
from jaxloss_kernels.head.projection import Projection
from jaxloss_kernels.head.setup import Setup
from jaxloss_kernels.source import Arrays, Job, Names
from jaxloss_kernels.tiles import accumulator_type

PREFIXES = {"logits": "", "teacher": "teacher_"}


@dataclass(frozen=True)
class Head:
    """Reads `hidden` `[rows, H]`, `head` and `bias`, and the same with `teacher_` before them."""

    transposed: Names  # the heads that are [classes, H]
    precision: lax.PrecisionLike
    strategy: str
    # The compiler has split the rows, so chunks would gather them. They may have several axes.
    whole_rows: bool = False
    trained: Names = frozenset({"hidden", "head", "bias"})

    def _aligned(self, job: Job) -> Job:
        """Class tiles are aligned already, and a CPU does not mind."""
        if job.engine.on_cpu or self.whole_rows or self.strategy == "memory":
            return job
        heads = [f"{prefix}head" for prefix in PREFIXES.values()]
        axes = {name: int(name not in self.transposed) for name in heads}
        return pad_classes(job, axes | {f"{prefix}bias": 0 for prefix in PREFIXES.values()})

    def _set_up(self, job: Job, frozen: bool = False) -> Setup:
        arrays, on_cpu = job.arrays, job.engine.on_cpu
        dtype = accumulator_type(*(array.dtype for array in arrays.values()))
        prefixes = {name: prefix for name, prefix in PREFIXES.items() if f"{prefix}head" in arrays}
        projections = {
            name: Projection(
                head=arrays[f"{prefix}head"],
                bias=arrays.get(f"{prefix}bias"),
                transposed=f"{prefix}head" in self.transposed,
                precision=self.precision,
                dtype=dtype,
                fenced=on_cpu,
            )
            for name, prefix in prefixes.items()
        }
        rows, hidden = job.row["counted"].size, arrays["hidden"].shape[-1]
        whole = self.whole_rows or jax.export.is_symbolic_dim(rows)
        student = projections["logits"]
        plan = plan_tiles(
            SMALLEST_CHUNK if whole else rows,
            hidden * jnp.dtype(student.operand_type(arrays["hidden"])).itemsize,
            student.classes,
            on_cpu=on_cpu,
            strategy="memory" if whole else self.strategy,
            frozen=frozen,
        )
        states = {name: arrays[f"{prefix}hidden"] for name, prefix in prefixes.items()}
        return Setup(job, plan._replace(rows=rows) if whole else plan, projections, states)

    def measure(self, job: Job) -> Measured:
        return forward.measure(self._set_up(self._aligned(job)))

    def measure_plainly(self, job: Job) -> Measured:
        return forward.measure_plainly(self._set_up(job))

    def pullback(
        self, job: Job, measured: Measured, cotangents: tuple[Array, ...], wanted: Names
    ) -> Arrays:
        setup = self._set_up(self._aligned(job))
        return cropped(backward.tiles_outside(setup, measured, cotangents, wanted), job)

    def measure_with_gradients(
        self, job: Job, weights: Array, wanted: Names
    ) -> tuple[Measured, Arrays]:
        setup = self._set_up(self._aligned(job), frozen="head" not in wanted)
        measured, gradients = backward.chunks_outside(setup, weights, wanted)
        return measured, cropped(gradients, job)
