"""The fused head as a source of logits."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.cpu import host
from jaxloss_kernels.head import ahead, backward, forward, narrow, top_k
from jaxloss_kernels.head.alignment import aligned, cropped, pad_classes
from jaxloss_kernels.head.plan import (
    SMALLEST_CHUNK,
    Work,
    chunk_of,
    cpu_block,
    holds_logits,
    plain_chunk,
    plan_for_accelerator,
    plan_for_cpu,
    plan_for_cpu_search,
)
from jaxloss_kernels.head.projection import Projection
from jaxloss_kernels.head.sweep import Setup
from jaxloss_kernels.source import Arrays, Job, Names, Seeds
from jaxloss_kernels.tiles import Row, accumulator_type

Strategy = Literal["auto", "speed", "memory"]
PREFIXES = {"logits": "", "teacher": "teacher_"}


@dataclass(frozen=True)
class Head:
    """Reads `hidden` `[rows, H]`, `head` and `bias`, and the same with `teacher_` before them."""

    transposed: Names
    precision: lax.PrecisionLike
    strategy: Strategy
    dtype: DTypeLike | None = None
    chunk_size: int | None = None

    tiled = True

    @property
    def keeps_gradients(self) -> bool:
        return self.strategy != "memory"

    def prepared(self, arrays: Arrays) -> tuple[Arrays, jax.ShapeDtypeStruct]:
        classes = arrays["head"].shape[0 if "head" in self.transposed else 1]
        dtype = accumulator_type(self.dtype or jnp.float32, *(x.dtype for x in arrays.values()))
        return arrays, jax.ShapeDtypeStruct((*arrays["hidden"].shape[:-1], classes), dtype)

    def _aligned(self, job: Job) -> Job:
        """Class tiles are aligned already, and a CPU does not mind."""
        if job.engine.backend.on_cpu or job.engine.automatic or self.strategy == "memory":
            return job
        heads = [f"{prefix}head" for prefix in PREFIXES.values()]
        axes = {name: int(name not in self.transposed) for name in heads}
        return pad_classes(job, axes | {f"{prefix}bias": 0 for prefix in PREFIXES.values()})

    def _operand(self, x: Array) -> Array:
        return x if self.dtype is None else x.astype(self.dtype)

    def _one_chunk(self, job: Job) -> bool:
        """Chunks would gather rows that the compiler split, and cannot cut a symbolic number."""
        unknown_split = job.engine.automatic and self.chunk_size is None
        return unknown_split or jax.export.is_symbolic_dim(job.row["counted"].size)

    def _set_up(self, job: Job, work: Work = "gradients") -> Setup:
        arrays, on_cpu = job.arrays, job.engine.backend.on_cpu
        logits = self.prepared(arrays)[1]
        prefixes = {name: prefix for name, prefix in PREFIXES.items() if f"{prefix}head" in arrays}
        # Each block has a result of the head's size, so none is taken where a chunk has no bound.
        in_blocks = on_cpu and self.chunk_size is None and not self._one_chunk(job)
        projections = {
            name: Projection(
                head=self._operand(arrays[f"{prefix}head"]),
                bias=arrays.get(f"{prefix}bias"),
                classes=logits.shape[-1],
                transposed=f"{prefix}head" in self.transposed,
                precision=self.precision,
                dtype=logits.dtype,
                fenced=on_cpu,
                block=cpu_block(logits.shape[-1]) if in_blocks else None,
            )
            for name, prefix in prefixes.items()
        }
        states = {
            name: self._operand(arrays[f"{prefix}hidden"]) for name, prefix in prefixes.items()
        }
        rows, hidden = job.row["counted"].size, arrays["hidden"].shape[-1]
        whole, student = self._one_chunk(job), projections["logits"]
        planned, strategy = (SMALLEST_CHUNK, "memory") if whole else (rows, self.strategy)
        if strategy == "auto" and "teacher" in projections:
            strategy = "speed"  # a divergence passes over both logits three times
        operands = jnp.dtype(student.operand_type(states["logits"]))
        if on_cpu and work == "top k":
            widened = operands == jnp.bfloat16 and host.emulates_bfloat16()
            plan = plan_for_cpu_search(planned, hidden, student.classes, widened)
        elif on_cpu:
            plan = plan_for_cpu(planned, hidden, operands.itemsize, student.classes, strategy, work)
        else:
            plan = plan_for_accelerator(planned, hidden, student.classes, strategy, work)
        if self.chunk_size is not None:
            plan = plan._replace(rows=chunk_of(rows, self.chunk_size))
        if job.engine.split_head and self.strategy != "memory":
            # Each tile would gather the head again.
            plan = plan._replace(classes=student.classes, keep=True)
        return Setup(job, plan._replace(rows=rows) if whole else plan, projections, states)

    def measure(self, job: Job) -> Measured:
        return forward.measure(self._set_up(self._aligned(job), "value"))

    def measure_best(self, job: Job, k: int) -> Measured:
        classes = self.prepared(job.arrays)[1].shape[-1]
        return top_k.measure_best(self._set_up(self._aligned(job), "top k"), k, classes)

    def plain_outputs(self, job: Job) -> Row:
        setup, rows = self._set_up(job), job.row["counted"].size
        size = rows if self._one_chunk(job) else plain_chunk(rows, setup.student.classes)
        size = size if self.chunk_size is None else min(size, self.chunk_size)
        return forward.plain_outputs(setup, size)

    def pullback(self, job: Job, measured: Measured, cotangents: Row, wanted: Names) -> Arrays:
        setup = self._set_up(self._aligned(job))
        return cropped(backward.pullback(setup, measured, cotangents, wanted), job)

    def held_for(self, arrays: Arrays, wanted: Names) -> Names:
        hidden, head = arrays["hidden"], arrays["head"]
        rows, operands = math.prod(hidden.shape[:-1]), {hidden.dtype, head.dtype}
        if self.chunk_size is not None or self.dtype not in (None, head.dtype):
            return wanted
        if "head" in wanted and holds_logits(rows, hidden.shape[-1], operands):
            return wanted - {"hidden", "head"} | {"logits"}
        return wanted

    def measure_ahead(self, job: Job, seeds: Seeds, wanted: Names) -> tuple[Measured, Arrays]:
        may_hold = not job.engine.backend.on_cpu and not self._one_chunk(job)
        if may_hold and (held := self.held_for(job.arrays, wanted)) != wanted:
            # Tracing could not tell how few rows a device has. The room is saved all the same.
            measured, found = self.measure_ahead(job, seeds, held)
            weights = seeds.rows["weights"]
            found |= self.from_held(job, found, jnp.ones((), weights.dtype), wanted - held)
            return measured, {name: found[name].astype(weights.dtype) for name in sorted(wanted)}
        hidden, (_, logits), room = job.arrays["hidden"], self.prepared(job.arrays), None
        work: Work = "gradients" if "head" in wanted else "frozen head"
        if "logits" in wanted:
            # It passes between back ends, so its shape must be the same in all.
            room = jnp.zeros_like(hidden, shape=(len(hidden), aligned(logits.shape[-1])))
            work = "held logits"
        setup = self._set_up(self._aligned(job), work)
        if room is None and narrow.fits(setup):
            measured, gradients = narrow.at_once(setup, seeds, wanted)
        else:
            measured, gradients = ahead.chunks_outside(setup, seeds, wanted - {"logits"}, room)
        return measured, cropped(gradients, job)

    def from_held(self, job: Job, found: Arrays, by: Array, wanted: Names) -> Arrays:
        setup = self._set_up(self._aligned(job), "held logits")
        return cropped(ahead.from_held(setup, found, by, wanted), job)
