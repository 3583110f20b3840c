"""Measuring an objective through the head, with no gradient."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head.projection import ClassTile
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.source import Arrays, Logits
from jaxloss_kernels.tiles import Row


def measure(setup: Setup) -> Measured:
    job, chunks = setup.job, setup.chunks()

    def step(_: None, index: Array) -> tuple[None, Measured]:
        hidden, row = chunks.take((setup.hidden, job.row), index)
        return None, job.objective.measure(Sweep(setup, hidden).fold, row)

    return chunks.restore(chunks.scan(step, None)[1])


def measure_plainly(setup: Setup) -> Measured:
    """No row is skipped, and no chunk's logits are kept for a derivative."""
    job, size = setup.job, setup.plan.rows
    everything = ClassTile(0, 0, setup.student.classes, None)
    projections = {
        name: replace(each, head=each.without_padding(each.head, job.row), fenced=False)
        for name, each in setup.projections.items()
    }
    scalars = {name: leaf for name, leaf in job.row.items() if not leaf.ndim}
    per_row = {name: leaf for name, leaf in job.row.items() if leaf.ndim}

    @jax.checkpoint
    def measure_chunk(chunk: tuple[Arrays, Row]) -> Measured:
        hidden, row = chunk
        wide = {
            name: projections[name].logits(jnp.where(jnp.isfinite(x), x, 0), everything)
            for name, x in hidden.items()
        }
        return Logits().measure_plainly(job._replace(arrays=wide, row=row | scalars))

    rows = job.row["counted"].size
    if rows == size:
        return measure_chunk((setup.hidden, per_row))

    def stack(x: Array) -> Array:
        padding = [(0, -rows % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-(-rows // size), size, *x.shape[1:])

    stacked = lax.map(measure_chunk, jax.tree.map(stack, (setup.hidden, per_row)))
    return jax.tree.map(lambda x: x.reshape(-1)[:rows], stacked)
