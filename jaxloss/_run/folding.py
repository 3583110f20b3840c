"""Under `vmap` with a shared head, the mapped axis becomes more rows of one call.

JAX's own batching would give each element a head gradient, and would skip no row.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._inputs.table import is_parameter, is_shared
from jaxloss._primitives.batched_by import batched_by
from jaxloss._run.eager import eagerly
from jaxloss._run.weighted import Point, Scores, Weighted, lazily
from jaxloss_kernels.source import Arrays

Scorer = Callable[[Weighted, Point], Scores]


def folding_vmap(score: Scorer, how: Weighted, point: Point) -> Scores:
    if not how.pipeline.source.tiled and score is not eagerly:
        return score(how, point)
    return batched_by(partial(_folded, score, how), partial(score, how), point)


def _folded(score: Scorer, how: Weighted, size: int, mapped: Any, point: Point) -> Scores | None:
    """None unless the head, the scalar options and what a row function closes over are shared."""
    (arrays, row, outer), is_mapped = point, mapped[0] | mapped[1] | mapped[2]
    if score is eagerly and not any((mapped[0] | mapped[1]).values()):
        # The elements share their logits, and so one pass each way.
        axes = {name: 0 if flag else None for name, flag in mapped[2].items()}
        return jax.vmap(lambda outer: lazily(how, (arrays, row, outer)), (axes,))(outer)
    scalars = {name for name, x in row.items() if x.ndim == is_mapped[name]}
    shared = scalars | {*filter(is_parameter, arrays), *filter(is_shared, outer)}
    if not is_mapped.get("hidden") or any(is_mapped[name] for name in shared):
        return None
    # The call's `shard_map` could not take in the Explicit mesh axis that splits this one.
    if jax.typeof(arrays["hidden"]).sharding.spec[0]:
        return None

    def fold(x: Array, is_mapped: bool) -> Array:
        return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

    def fold_rows(named: Arrays) -> Arrays:
        return {
            name: x if name in shared else fold(x, is_mapped[name]) for name, x in named.items()
        }

    dispatch = how.pipeline.dispatch
    logits = jax.ShapeDtypeStruct((size, *dispatch.logits.shape), dispatch.logits.dtype)
    pipeline = replace(how.pipeline, dispatch=replace(dispatch, logits=logits))
    folded = Weighted(pipeline, None if how.sums is None else (size, *how.sums))
    return folding_vmap(score, folded, (fold_rows(arrays), fold_rows(row), fold_rows(outer)))
