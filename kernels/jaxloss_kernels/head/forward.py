"""Measuring an objective through the head, with no hand-written gradient."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.columns import marked
from jaxloss_kernels.head.projection import ClassTile
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.operands import empty_slot
from jaxloss_kernels.source import Arrays, Logits
from jaxloss_kernels.tiles import Row


def measure(setup: Setup) -> Measured:
    job, chunks = setup.job, setup.chunks()

    def step(_: None, index: Array) -> tuple[None, Measured]:
        hidden, row = chunks.take_any((setup.hidden, job.row), index)
        return None, job.objective.measure(Sweep(setup, hidden).fold, row)

    return chunks.restore(chunks.scan(step, None)[1])


def plain_outputs(setup: Setup, size: int) -> Row:
    """In chunks of `size` rows. None is skipped, and no logits are kept for any derivative."""
    job, student = setup.job, setup.student
    everything = ClassTile(0, 0, student.classes, None)
    projections = {
        name: replace(each, head=each.without_padding(each.head, job.row), fenced=False)
        for name, each in setup.projections.items()
    }
    scalars = {name: leaf for name, leaf in job.row.items() if not leaf.ndim}
    per_row = {name: leaf for name, leaf in job.row.items() if leaf.ndim}
    # The chunks' parts in a gradient are summed in the type that it has outside the loop.
    head = projections["logits"].head.astype(student.dtype)
    bias = None if student.bias is None else student.bias.astype(student.dtype)

    @jax.checkpoint
    def of_chunk(chunk: tuple[Arrays, Row]) -> Row:
        hidden, row = chunk
        own = replace(projections["logits"], head=head.astype(student.head.dtype), bias=bias)
        wide = {
            name: each.logits(jnp.where(jnp.isfinite(hidden[name]), hidden[name], 0), everything)
            for name, each in (projections | {"logits": own}).items()
        }
        if "exclude" in row:
            wide["where"] = ~marked(row["exclude"], student.classes)
        return Logits().plain_outputs(job._replace(arrays=wide, row=row | scalars))

    rows = job.row["counted"].size
    if rows == size:
        return of_chunk((setup.hidden, per_row))

    def stack(name: str, x: Array) -> Array:
        padding = [(0, -rows % size)] + [(0, 0)] * (x.ndim - 1)
        padded = jnp.pad(x, padding, constant_values=empty_slot(name))
        return padded.reshape(-(-rows // size), size, *x.shape[1:])

    chunks = [
        {name: stack(name, x) for name, x in each.items()} for each in (setup.hidden, per_row)
    ]
    stacked = lax.map(of_chunk, (chunks[0], chunks[1]))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], stacked)
