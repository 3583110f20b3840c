"""Each row's largest logits, found in the sweep that folds its normalizer."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss_kernels import columns
from jaxloss_kernels.arithmetic.normalizer import exponential_terms, gap, logits, normalizer_fold
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.head.projection import ClassTile, scan_tiles
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.operands import Wide, operands_of
from jaxloss_kernels.tiles import Fold, Math, Row, Summary, Sums, Tile, merge_stacked
from jaxloss_kernels.xla import whole_tile

SMALLEST_GROUP = 8


class Best(NamedTuple):
    """The largest first, and of equals the lower id."""

    values: Array
    ids: Array


def _top_k(x: Array, k: int) -> Best:
    # XLA sorts the whole row instead, if it has first merged a slice of the result into this one.
    # A barrier each, since one on the pair aborts its compiler on a mesh.
    return Best(*map(lax.optimization_barrier, lax.top_k(x, min(k, x.shape[-1]))))


def _among(candidates: Best, k: int) -> Best:
    """Equal candidates must stand in the order of their ids."""
    values, places = _top_k(candidates.values, k)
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
        return _top_k(x, k)
    # A reshape would have the logits copied, unless the groups divide them.
    window = (*(1 for _ in rows), size)
    maxima = lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")
    first = jnp.sort(_top_k(maxima, k).ids)[..., None] * size
    ids = first + lax.broadcasted_iota(jnp.int32, (*rows, k, size), x.ndim)
    # The columns that fill no group are candidates in any case.
    last = width - width % size + lax.broadcasted_iota(jnp.int32, (*rows, width % size), x.ndim - 1)
    ids = jnp.concatenate([ids.reshape(*rows, k * size), last], -1)
    return _among(Best(columns.read(x, ids), ids), k)


def _other_exponentials(tile: Tile, _: None) -> Sums:
    x, top = logits(tile), tile.math.finite(tile.row["top"])
    return exponential_terms(tile, x, top, tile.math.exp(gap(x, top, tile.row, tile.math)), "label")


def _from_first(engine: Engine, wide: Wide, row: Row, best: Best) -> Summary:
    """What `normalizer_fold("maximum")` gives, in one pass, since the maximum is known."""
    top = best.values[..., 0]
    known = row | {"top": top, "label": best.ids[..., 0]}
    sums = engine.fold_piece(wide, Fold("after_first", _other_exponentials), known).sums
    return Summary(top, sums | {"ties": (top != -jnp.inf).astype(top.dtype)})


def measure_best(setup: Setup, k: int, classes: int) -> Measured:
    """As if the best `k` were listed. Their ids are a figure. `classes` leaves out any padding."""
    engine, chunks, fold = setup.job.engine, setup.chunks(), normalizer_fold("maximum")

    # A narrower tile would offer the columns that it shares with the one before.
    size = max(setup.plan.classes, min(k, classes))

    def chunk_step(_: None, index: Array) -> tuple[None, Measured]:
        hidden, row = chunks.take_any((setup.hidden, setup.job.row), index)

        def tile_step(_: None, tile: ClassTile) -> tuple[None, Any]:
            seen = tile.view(row)
            wide = Sweep(setup, hidden).logits(tile, seen)
            best = largest(logits(whole_tile(operands_of(wide, seen), Math())), min(k, classes))
            summary = _from_first(engine, wide, seen, best)
            return None, (summary, best._replace(ids=best.ids + seen["first_column"]))

        _, (parts, bests) = scan_tiles(tile_step, None, setup.student.classes, size)
        summary = engine.joined(fold, merge_stacked(fold, parts, row, Math()), row)
        best = _merged(bests, min(k, classes))
        if engine.shards is not None:
            best = _merged(engine.shards.gathered(best), k)
        summary = summary._replace(sums=summary.sums | {"listed_logit": best.values})
        return None, Measured(summary, {"ids": best.ids})

    return chunks.restore(chunks.scan(chunk_step, None)[1])
