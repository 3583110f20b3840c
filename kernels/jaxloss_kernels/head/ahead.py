"""The head's gradients in the forward pass, with the chunks of rows as the outer loop.

A chunk's logits serve its value and its gradients, which makes three matmuls. What is held for the
backward pass is those gradients in float32 or, for a small bfloat16 batch, that of the logits.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.bits import from_bits, to_bits
from jaxloss_kernels.head.backward import add_at, tiles_outside
from jaxloss_kernels.head.chunks import Chunks, SplitChunk, only_rows
from jaxloss_kernels.head.plan import ACCELERATOR_ROWS, ACCELERATOR_SMALL_TILE
from jaxloss_kernels.head.projection import ClassTile, scan_tiles
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.product import scaled
from jaxloss_kernels.sizes import even_parts
from jaxloss_kernels.source import Arrays, Names, Seeds


def chunks_outside(
    setup: Setup, seeds: Seeds, wanted: Names, held: Array | None
) -> tuple[Measured, Arrays]:
    """The measurements and the gradients of the weighted sum, in the accumulators' type.

    With `held`, the logits' gradient is written there, and its two matmuls are left for later.
    """
    arrays = setup.job.arrays
    student, chunks, axes = setup.student, setup.chunks(), setup.class_axes(wanted)

    def chunk_step(totals: Arrays, index: Array) -> tuple[Arrays, Any]:
        hidden, row, rows = chunks.take_any((setup.hidden, setup.job.row, seeds.rows), index)
        sweep = Sweep(setup, hidden)
        measured, row, live, gradient = sweep.measure_ahead(row, seeds._replace(rows=rows))
        states = only_rows(live, hidden["logits"])

        def tile_step(sums: Arrays, tile: ClassTile) -> tuple[Arrays, None]:
            parts = sweep.parts(states, tile, tile.view(row), wanted, gradient)
            found = {
                n: add_at(sums[n], parts[n], tile.start, axes.get(n, 0)) for n in sorted(wanted)
            }
            if held is not None:
                piece = student.fence(to_bits(parts["logits"]))
                corner = _corner(chunks, index, tile)
                found["logits"] = lax.dynamic_update_slice(sums["logits"], piece, corner)
            return found, None

        own = setup.row_zeros(wanted, states.shape)
        sums, _ = scan_tiles(tile_step, totals | own, student.classes, setup.plan.classes)
        own = {name: only_rows(live, sums.pop(name)) for name in own}
        if held is not None:
            own["live"] = live.astype(jnp.int32)
        return sums, (measured, own)

    totals = {name: jnp.zeros_like(arrays[name], student.dtype) for name in axes}
    if held is not None:
        totals["logits"] = to_bits(held)
    totals, stacked = chunks.scan(chunk_step, totals)
    measured, own = chunks.restore(stacked)
    if held is not None:
        # Another program may read it, with another plan.
        own["held_first"] = (chunks.counted | (not chunks.reordered)).astype(jnp.int32)
    return measured, totals | own


def from_held(setup: Setup, held: Arrays, by: Array, wanted: Names) -> Arrays:
    """The gradients of the hidden states and the head, from what `chunks_outside` held instead."""
    first, size, student = held["held_first"] != 0, setup.plan.rows, setup.student
    if not setup.job.engine.backend.on_cpu:
        size = max(size, even_parts(first.size, ACCELERATOR_ROWS, 16))
        if size == first.size:
            # Nothing is added to these matmuls' results, so no float32 copy of them need exist.
            student = replace(student, dtype=setup.operand_type)
        else:
            tile = even_parts(student.classes, ACCELERATOR_SMALL_TILE, 128)
            setup = setup._replace(plan=setup.plan._replace(classes=tile))
    chunks = (SplitChunk if setup.job.engine.automatic else Chunks)(first, size, reordered=True)
    row = setup.job.row | {"live": held["live"]}

    def parts_of(tile: ClassTile, index: Array) -> Arrays:
        states, seen = chunks.take((setup.hidden["logits"], tile.view(row)), index)
        # Tying the array to the index keeps the slice inside the loop.
        whole, corner = lax.optimization_barrier((held["logits"], _corner(chunks, index, tile)))
        gradient = lax.dynamic_slice(whole, corner, (chunks.size, tile.size))
        if tile.overlap is not None:
            column = lax.broadcasted_iota(jnp.int32, gradient.shape, 1)
            gradient = jnp.where(column < tile.overlap, 0, gradient)
        states = only_rows(seen["live"] != 0, states)
        return student.gradients(states, tile, seen, from_bits(gradient), wanted)

    types = {name: setup.job.arrays[name].dtype for name in sorted(wanted)}
    gradients = tiles_outside(setup, chunks, parts_of, types, partial(scaled, cotangent=by))
    if "hidden" in wanted:
        gradients["hidden"] = only_rows(row["live"] != 0, gradients["hidden"])
    return gradients


def _corner(chunks: Chunks, index: Array, tile: ClassTile) -> list[Array]:
    return [jnp.int32(chunks.start(index)), jnp.int32(tile.start)]
