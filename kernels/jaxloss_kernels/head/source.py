"""The fused head as a source of logits."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head import backward, forward
from jaxloss_kernels.head.alignment import cropped, pad_classes
from jaxloss_kernels.head.plan import SMALLEST_CHUNK, plan_tiles
from jaxloss_kernels.head.projection import Projection
from jaxloss_kernels.head.sweep import Setup
from jaxloss_kernels.source import Arrays, Job, Names
from jaxloss_kernels.tiles import accumulator_type

Strategy = Literal["auto", "speed", "memory"]
PREFIXES = {"logits": "", "teacher": "teacher_"}


@dataclass(frozen=True)
class Head:
    """Reads `hidden` `[rows, H]`, `head` and `bias`, and the same with `teacher_` before them."""

    transposed: Names
    precision: lax.PrecisionLike
    strategy: Strategy

    tiled = True

    @property
    def keeps_gradients(self) -> bool:
        return self.strategy != "memory"

    def prepared(self, arrays: Arrays) -> tuple[Arrays, jax.ShapeDtypeStruct]:
        classes = arrays["head"].shape[0 if "head" in self.transposed else 1]
        dtype = accumulator_type(*(x.dtype for x in arrays.values()))
        return arrays, jax.ShapeDtypeStruct((*arrays["hidden"].shape[:-1], classes), dtype)

    def _aligned(self, job: Job) -> Job:
        """Class tiles are aligned already, and a CPU does not mind."""
        if job.engine.backend.on_cpu or job.engine.automatic or self.strategy == "memory":
            return job
        heads = [f"{prefix}head" for prefix in PREFIXES.values()]
        axes = {name: int(name not in self.transposed) for name in heads}
        return pad_classes(job, axes | {f"{prefix}bias": 0 for prefix in PREFIXES.values()})

    def _set_up(self, job: Job, frozen: bool = False) -> Setup:
        arrays, on_cpu = job.arrays, job.engine.backend.on_cpu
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
        # Chunks would gather rows that the compiler has split.
        whole = job.engine.automatic or jax.export.is_symbolic_dim(rows)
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
