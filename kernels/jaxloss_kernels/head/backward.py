"""The head's gradients in the backward pass, with the class tiles as the outer loop.

The logits are made again, and each tile of the head gradient is finished before the next begins.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.bits import from_bits, to_bits
from jaxloss_kernels.head.chunks import Chunks
from jaxloss_kernels.head.projection import ClassTile, scan_tiles
from jaxloss_kernels.head.sweep import Setup, Sweep, have_cotangents
from jaxloss_kernels.source import Arrays, Names
from jaxloss_kernels.tiles import Row


def add_at(total: Array, part: Array, start: Array | int, axis: int) -> Array:
    part = part.astype(total.dtype)
    if part.shape == total.shape:
        return total + part
    held = lax.dynamic_slice_in_dim(total, start, part.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, held + part, start, axis)


def _resized(array: Array, axis: int, size: int) -> tuple[int, ...]:
    return (*array.shape[:axis], size, *array.shape[axis + 1 :])


def tiles_outside(
    setup: Setup,
    chunks: Chunks,
    parts_of: Callable[[ClassTile, Array], Arrays],
    types: Mapping[str, DTypeLike],
    finished: Callable[[Array], Array] = lambda x: x,
) -> Arrays:
    """Sums the parts that each tile and chunk index has in the gradients that `types` names."""
    arrays, student, axes = setup.job.arrays, setup.student, setup.class_axes(types)

    def tile_step(results: Arrays, tile: ClassTile) -> tuple[Arrays, None]:
        def chunk_step(sums: Arrays, index: Array) -> tuple[Arrays, None]:
            parts = parts_of(tile, index)
            starts = {name: 0 if name in axes else index * chunks.size for name in sums}
            return {name: add_at(sums[name], parts[name], starts[name], 0) for name in sums}, None

        fresh = {
            name: jnp.zeros_like(
                arrays[name], student.dtype, _resized(arrays[name], axis, tile.size)
            )
            for name, axis in axes.items()
        }
        sums, _ = chunks.scan(chunk_step, results | fresh)
        for name, axis in axes.items():
            piece = to_bits(finished(sums[name]).astype(types[name]))
            sums[name] = lax.dynamic_update_slice_in_dim(results[name], piece, tile.start, axis)
        return sums, None

    results = {name: to_bits(jnp.zeros_like(arrays[name], types[name])) for name in axes}
    own = setup.row_zeros(types, _resized(arrays["hidden"], 0, chunks.count * chunks.size))
    results, _ = scan_tiles(tile_step, results | own, student.classes, setup.plan.classes)
    for name in own:
        by_chunk = results[name].reshape(chunks.count, chunks.size, *own[name].shape[1:])
        results[name] = finished(chunks.restore(by_chunk)).astype(types[name])
    return jax.tree.map(from_bits, results)


def pullback(setup: Setup, measured: Measured, cotangents: Row, wanted: Names) -> Arrays:
    """The gradients for any cotangents, in their inputs' types."""
    _, _, arrays, row = setup.job
    live = have_cotangents(cotangents, row)
    chunks, row = Chunks(live, setup.plan.rows), setup.with_coefficients(measured, row, cotangents)
    # Given the forward pass's own operands, XLA makes a small batch's logits only once.
    shared = setup.job.engine.backend.on_cpu and setup.plan.keep and not chunks.reordered

    def parts_of(tile: ClassTile, index: Array) -> Arrays:
        hidden, seen = chunks.take((setup.hidden, tile.view(row)), index)
        if shared:
            return Sweep(setup, setup.hidden).parts(hidden["logits"], tile, tile.view(row), wanted)
        return Sweep(setup, hidden).parts(hidden["logits"], tile, seen, wanted)

    return tiles_outside(
        setup, chunks, parts_of, {name: (arrays | row)[name].dtype for name in sorted(wanted)}
    )
