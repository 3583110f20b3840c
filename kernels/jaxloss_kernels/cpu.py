"""The XLA back end as tuned for CPUs.

XLA's CPU compiler runs a reduction in one vectorised pass only if all that feeds it is arithmetic,
with no comparison or select, and nothing in it is shared with another reduction. Otherwise it
writes the terms out in float32 first, which is several times slower. So here comparisons are
spelled as arithmetic, and each reduction is given a private view of its inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.tiles import (
    Fold,
    Math,
    Operands,
    Summary,
    Tile,
    Write,
    accumulator_type,
    presence,
)
from jaxloss_kernels.xla import (
    XlaBackend,
    logits_of,
    row_maximum,
    row_sum,
    whole_tile,
    without_mask,
)

# Below this many elements XLA does not use those passes, and selects are cheaper.
FEWEST_ELEMENTS = 4096
# Column indices are compared in floating point.
MOST_CLASSES = 2**24


def private(tree: Any) -> Any:
    """The same values, which XLA will not recognise as such."""
    return jax.tree.map(lax.optimization_barrier, tree)


def _arithmetic_math(label: Array | None, dtype: Any) -> Math:
    info = jnp.finfo(dtype)
    # `steep` takes the smallest difference there is to 1.
    zero, one, steep, least = private(
        [jnp.array(c, dtype) for c in (0, 1, 1 / info.tiny, info.min)]
    )

    def greater(a: Array, b: Array) -> Array:
        return jnp.minimum(jnp.maximum((a - b) * steep, zero), one)

    def off_label(tile: Tile, x: Array) -> Array:
        assert label is not None
        return x * jnp.minimum(jnp.abs(tile.column - label.astype(dtype)[..., None]), one)

    def map_finite(function: Callable[[Array], Array], x: Array, slope: Any) -> Array:
        bounded = jnp.maximum(x, least)
        return function(bounded) + (x - bounded)

    def product(weight: Array, value: Array) -> Array:
        return weight * jnp.maximum(value, least / (one - greater(weight, zero)))

    return Math(
        greater=greater,
        at_least=lambda a, b: one - greater(b, a),
        off_label=off_label,
        map_finite=map_finite,
        product=product,
    )


def _private_tile(operands: Operands) -> Tile:
    operands = private(operands)
    dtype = accumulator_type(operands.wide["logits"].dtype)
    tile = whole_tile(operands, _arithmetic_math(operands.label, dtype))
    return tile._replace(column=private(tile.column.astype(dtype)))


def _masked_once(operands: Operands) -> Operands:
    """A mask takes a select, so it is applied once for all reductions, in the stored type."""
    present = presence(whole_tile(operands, Math()))
    if present is None:
        return operands
    masked = {name: jnp.where(present, x, -jnp.inf) for name, x in logits_of(operands).items()}
    return without_mask(operands, masked)


@dataclass(frozen=True)
class CpuBackend(XlaBackend):
    """Gives the same results as `XlaBackend`."""

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        logits = operands.wide["logits"]
        if logits.size < FEWEST_ELEMENTS or logits.shape[-1] > MOST_CLASSES:
            return super().fold(fold, operands)
        operands = _masked_once(operands)
        shift = None if fold.peak is None else row_maximum(fold.peak(_private_tile(operands)))

        def terms() -> dict[str, Array]:
            view = None if shift is None else private(shift)[..., None]
            return fold.terms(_private_tile(operands), view)

        first = terms()
        sums = {name: terms()[name] if index else first[name] for index, name in enumerate(first)}
        return Summary(shift, {name: row_sum(term) for name, term in sums.items()})

    def write(self, write: Write, operands: Operands) -> Array:
        # Keeps per-row arithmetic from being redone for every element.
        return super().write(write, private(operands))
