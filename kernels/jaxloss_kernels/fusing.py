"""The XLA back end as tuned for a GPU's compiler."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxloss_kernels.operands import is_scaled
from jaxloss_kernels.tiles import (
    Fold,
    Operands,
    Prepare,
    Summary,
    Sums,
    Write,
    lowest,
    restate,
)
from jaxloss_kernels.xla import XlaBackend, oriented, selected, whole_tile

# Up to this width, the compiler makes one kernel of successive passes.
WIDEST_FUSED_ROW = 16384
# With more sums, rescaling each for every element would cost more than a second read.
MOST_RUNNING_SUMS = 3
# A call this small is bound by its launches, and a gather of the labels' logits often takes one.
WIDEST_SELECTED_ROW, MOST_SELECTED_LOGITS = 32, 2**16


def _exp_of_own_gap(gap: Array) -> Array:
    """A logit's gap from itself is 0, -inf or NaN."""
    return jnp.maximum(1 + gap, 0)


@dataclass(frozen=True)
class FusingBackend(XlaBackend):
    def fuses(self, write: Write, logits: Array) -> bool:
        width = logits.shape[-1]
        return not is_symbolic_dim(width) and 0 < width <= WIDEST_FUSED_ROW

    def pick(self, fold: Fold, operands: Operands) -> Sums:
        logits = operands.wide["logits"]
        small = not is_symbolic_dim(logits.size) and logits.size <= MOST_SELECTED_LOGITS
        if small and logits.shape[-1] <= WIDEST_SELECTED_ROW:
            return selected(fold, self.tile(operands, self.math), self.axis)
        return super().pick(fold, operands)

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        """Finds the maximum and the sums in one read: each element is a summary, and they merge."""
        if fold.peak is None or fold.rescale is None or is_scaled(operands.row):
            return super().fold(fold, operands)
        tile = self.tile(operands, self.math._replace(exp=_exp_of_own_gap))
        peak = fold.peak(tile)
        own = Summary(peak, fold.terms(tile, peak))
        if len(own.sums) > MOST_RUNNING_SUMS:
            return super().fold(fold, operands)

        def merged(first: Any, second: Any) -> Summary:
            # Only the lower is restated, which saves an exponential.
            ordered = partial(jax.tree.map, partial(jnp.where, first.shift < second.shift))
            low, high = ordered(first, second), ordered(second, first)
            shift = jnp.maximum(first.shift, second.shift)
            return Summary(
                shift, jax.tree.map(jnp.add, high.sums, restate(fold, low, shift, {}, self.math))
            )

        zero: Any = np.zeros((), peak.dtype)
        empty = Summary(zero + lowest(peak.dtype), dict.fromkeys(own.sums, zero))
        return lax.reduce(own, empty, merged, (peak.ndim + self.axis,))

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        # A loss keeps its summary, and XLA makes no such kernel with two results.
        if fold.at_label or not self.fuses(write, operands.wide["logits"]):
            return super().fold_and_write(fold, prepare, write, operands)
        tile, shift = whole_tile(oriented(operands, self.axis), self.math, self.axis), None
        if fold.peak is not None:
            tile = self.tile(operands, self.math)  # only a maximum needs its logits pinned
            shift = fold.peak(tile).max(self.axis, keepdims=True, initial=-jnp.inf)
        total = partial(jnp.sum, axis=self.axis, keepdims=True)
        terms = fold.terms(tile, shift)
        sums = fold.chained(tile, shift, total) if fold.chained else jax.tree.map(total, terms)
        # XLA finds such a kernel where a reduction meets its own input again, as a shift does.
        met = sums if fold.peak else {name: 0 * terms[name] + sums[name] for name in sums}
        values = write.values(tile._replace(row=prepare(Summary(shift, met), tile.row, self.math)))
        summary = jax.tree.map(lambda x: x.squeeze(self.axis), Summary(shift, sums))
        return summary, jnp.moveaxis(values.astype(write.dtype), self.axis, -1)
