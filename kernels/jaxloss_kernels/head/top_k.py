"""Each row's largest logits, found in the sweep that folds its normalizer."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels import columns
from jaxloss_kernels.arithmetic.normalizer import logits, normalizer_fold
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.head.projection import ClassTile, scan_tiles
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.operands import operands_of
from jaxloss_kernels.tiles import Math, merge_stacked
from jaxloss_kernels.xla import whole_tile

SMALLEST_GROUP = 8


class Best(NamedTuple):
    """The largest first, and of equals the lower id."""

    values: Array
    ids: Array


def _among(candidates: Best, k: int) -> Best:
    """Equal candidates must stand in the order of their ids."""
    values, places = lax.top_k(candidates.values, min(k, candidates.values.shape[-1]))
    return Best(values, columns.read(candidates.ids, places))


def _merged(parts: Best, k: int) -> Best:
    """From those of successive sets of classes, stacked along the first axis."""
    joined = jax.tree.map(lambda x: jnp.concatenate([*x], -1), parts)
    return joined if len(parts.ids) == 1 else _among(joined, k)


def largest(x: Array, k: int) -> Best:
    """`lax.top_k`, sooner. The answer lies in the `k` groups of columns with the largest maxima."""
    *rows, width = x.shape
    size = 2 ** round(math.log2(width / k) / 2)
    if size < SMALLEST_GROUP:
        return Best(*lax.top_k(x, min(k, width)))
    count = width // size
    grouped = x[..., : count * size].reshape(*rows, count, size)
    chosen = jnp.sort(lax.top_k(grouped.max(-1), k)[1])[..., None]
    values = jnp.take_along_axis(grouped, chosen, -2, mode="promise_in_bounds")
    values = jnp.concatenate([values.reshape(*rows, k * size), x[..., count * size :]], -1)
    values, places = lax.top_k(values, k)
    group = jnp.where(places < k * size, columns.read(chosen[..., 0], places // size), count)
    return Best(values, group * size + places % size)


def measure_best(setup: Setup, k: int, classes: int) -> Measured:
    """As if the best `k` were listed. Their ids are a figure. `classes` leaves out any padding."""
    engine, chunks, fold = setup.job.engine, setup.chunks(), normalizer_fold("maximum")

    def chunk_step(_: None, index: Array) -> tuple[None, Measured]:
        hidden, row = chunks.take_any((setup.hidden, setup.job.row), index)

        def tile_step(_: None, tile: ClassTile) -> tuple[None, Any]:
            seen = tile.view(row)
            wide = Sweep(setup, hidden).logits(tile, seen)
            best = largest(logits(whole_tile(operands_of(wide, seen), Math())), min(k, classes))
            best = best._replace(ids=best.ids + seen["first_column"])
            return None, (engine.fold_piece(wide, fold, seen), best)

        _, (parts, bests) = scan_tiles(tile_step, None, setup.student.classes, setup.plan.classes)
        summary = engine.joined(fold, merge_stacked(fold, parts, row, Math()), row)
        best = _merged(bests, min(k, classes))
        if engine.shards is not None:
            best = _merged(engine.shards.gathered(best), k)
        summary = summary._replace(sums=summary.sums | {"listed_logit": best.values})
        return None, Measured(summary, {"ids": best.ids})

    return chunks.restore(chunks.scan(chunk_step, None)[1])
