"""The head's gradients, in two loop orders.

With the chunks outside, a chunk's logits serve its value and its gradients: three matmuls, but the
whole head gradient is accumulated in float32. With the tiles outside the logits are made again,
and each tile of the head gradient is finished before the next begins.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head.bits import from_bits, to_bits
from jaxloss_kernels.head.float16 import float16_gain
from jaxloss_kernels.head.projection import ClassTile, scan_tiles
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.source import Arrays, Names
from jaxloss_kernels.tiles import Math, Row


def _is_float16(setup: Setup) -> bool:
    return setup.student.operand_type(setup.hidden["logits"]) == jnp.float16


def _with_coefficients(
    setup: Setup, measured: Measured, row: Row, cotangents: tuple[Array, ...]
) -> Row:
    """The row for its gradient tiles. In float16 they are multiplied by its `gain`."""
    objective = setup.job.objective
    found = row | objective.coefficients(measured, row, cotangents, Math())
    if not _is_float16(setup):
        return found
    gain = float16_gain(objective.gradient_bound(found))
    raised = tuple(cotangent * gain for cotangent in cotangents)
    return row | objective.coefficients(measured, row, raised, Math()) | {"gain": gain}


def _class_axes(setup: Setup, wanted: Names) -> dict[str, int]:
    axes = {"head": setup.student.class_axis, "bias": 0}
    return {name: axis for name, axis in axes.items() if name in wanted}


def _resized(array: Array, axis: int, size: int) -> tuple[int, ...]:
    return (*array.shape[:axis], size, *array.shape[axis + 1 :])


def _add_at(total: Array, part: Array, start: Array | int, axis: int) -> Array:
    if part.shape == total.shape:
        return total + part
    held = lax.dynamic_slice_in_dim(total, start, part.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, held + part, start, axis)


def _only_rows(live: Array, x: Array) -> Array:
    """A dropped row's NaN must not reach the head, nor the head's a dropped row."""
    return jnp.where(live[..., None], x, 0)


def _tile_gradient(setup: Setup, sweep: Sweep, tile: ClassTile, row: Row) -> Array:
    dtype = setup.student.operand_type(sweep.hidden["logits"])
    return setup.job.engine.gradient(setup.job.objective, sweep.logits(tile), row, dtype)


def chunks_outside(setup: Setup, weights: Array, wanted: Names) -> tuple[Measured, Arrays]:
    """The measurements and the gradients of the weighted sum, in the accumulators' type."""
    engine, objective, arrays, _ = setup.job
    student, chunks, axes = setup.student, setup.chunks(), _class_axes(setup, wanted)
    one_pass = (
        engine.backend.one_pass and setup.plan.classes == student.classes and not _is_float16(setup)
    )

    def chunk_step(totals: Arrays, index: Array) -> tuple[Arrays, Any]:
        hidden, row, weight = chunks.take((setup.hidden, setup.job.row, weights), index)
        sweep, live = Sweep(setup, hidden), weight != 0
        states = _only_rows(live, hidden["logits"])
        gradient = None
        if one_pass and objective.single_fold() is not None:
            wide = sweep.logits(ClassTile(0, 0, student.classes, None))
            dtype = student.operand_type(states)
            measured, gradient = engine.measure_with_gradient(objective, wide, row, weight, dtype)
        else:
            measured = objective.measure(sweep.fold, row)
            row = _with_coefficients(setup, measured, row, (weight,))

        def tile_step(sums: Arrays, tile: ClassTile) -> tuple[Arrays, None]:
            seen = tile.view(row)
            ready = _tile_gradient(setup, sweep, tile, seen) if gradient is None else gradient
            parts = student.gradients(states, tile, seen, ready, wanted)
            return {n: _add_at(sums[n], parts[n], tile.start, axes.get(n, 0)) for n in sums}, None

        own = {name: jnp.zeros_like(states, student.dtype) for name in wanted & {"hidden"}}
        sums, _ = scan_tiles(tile_step, totals | own, student.classes, setup.plan.classes)
        own = {name: _only_rows(live, sums.pop(name)) for name in own}
        return sums, (measured, own)

    totals = {name: jnp.zeros_like(arrays[name], student.dtype) for name in axes}
    totals, stacked = chunks.scan(chunk_step, totals)
    measured, own = chunks.restore(stacked)
    return measured, totals | own


def tiles_outside(
    setup: Setup, measured: Measured, cotangents: tuple[Array, ...], wanted: Names
) -> Arrays:
    """The gradients for any cotangents, in their arrays' types."""
    _, _, arrays, row = setup.job
    live = reduce(jnp.logical_or, [each != 0 for each in cotangents]) & (row["counted"] != 0)
    setup = setup._replace(job=setup.job._replace(row=row | {"counted": live.astype(jnp.int32)}))
    student, chunks, axes = setup.student, setup.chunks(), _class_axes(setup, wanted)
    row = _with_coefficients(setup, measured, row, cotangents)

    def tile_step(results: Arrays, tile: ClassTile) -> tuple[Arrays, None]:
        def chunk_step(sums: Arrays, index: Array) -> tuple[Arrays, None]:
            hidden, seen = chunks.take((setup.hidden, tile.view(row)), index)
            gradient = _tile_gradient(setup, Sweep(setup, hidden), tile, seen)
            parts = student.gradients(hidden["logits"], tile, seen, gradient, wanted)
            starts = {name: 0 if name in axes else index * chunks.size for name in sums}
            return {name: _add_at(sums[name], parts[name], starts[name], 0) for name in sums}, None

        fresh = {
            name: jnp.zeros_like(
                arrays[name], student.dtype, _resized(arrays[name], axis, tile.size)
            )
            for name, axis in axes.items()
        }
        sums, _ = chunks.scan(chunk_step, results | fresh)
        for name, axis in axes.items():
            piece = to_bits(sums[name].astype(arrays[name].dtype))
            sums[name] = lax.dynamic_update_slice_in_dim(results[name], piece, tile.start, axis)
        return sums, None

    results = {name: to_bits(jnp.zeros_like(arrays[name])) for name in axes}
    if "hidden" in wanted:
        shape = _resized(arrays["hidden"], 0, chunks.count * chunks.size)
        results["hidden"] = jnp.zeros_like(arrays["hidden"], student.dtype, shape)
    results, _ = scan_tiles(tile_step, results, student.classes, setup.plan.classes)
    if "hidden" in wanted:
        by_chunk = results["hidden"].reshape(chunks.count, chunks.size, *shape[1:])
        results["hidden"] = chunks.restore(by_chunk).astype(arrays["hidden"].dtype)
    return jax.tree.map(from_bits, results)
