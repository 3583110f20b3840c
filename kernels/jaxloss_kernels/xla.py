"""The XLA back end: a whole array is one tile, and the compiler fuses the passes."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.tiles import (
    Fold,
    Math,
    Operands,
    Prepare,
    Summary,
    Sums,
    Tile,
    Write,
    lowest,
)

# Before this release a CPU drops barriers ahead of fusion, the one at the start of a call too.
BARRIERS_HOLD = jax.__version_info__ >= (0, 11)


def oriented(operands: Operands, axis: int) -> Operands:
    """Moves the classes back to the `axis` that the caller had them on. XLA cancels both moves."""
    return operands._replace(wide=jax.tree.map(lambda x: jnp.moveaxis(x, -1, axis), operands.wide))


def whole_tile(operands: Operands, math: Math, axis: int = -1) -> Tile:
    """All of the operands as one tile. Their classes are on `axis`, which is negative."""
    shape = operands.wide["logits"].shape
    sizes = [size if index == len(shape) + axis else 1 for index, size in enumerate(shape)]
    column = lax.broadcasted_iota(jnp.int32, sizes, len(shape) + axis)
    row, label = jax.tree.map(partial(per_row, axis=axis), (operands.row, operands.label))
    return Tile(operands.wide, row, column, False if label is None else column == label, math)


def per_row(values: Array, axis: int) -> Array:
    """Broadcastable to a whole tile."""
    return jnp.expand_dims(values, axis) if values.ndim else values


def unfused(logits: Array) -> Array:
    """Keeps the product that made a logit from being fused, unrounded, with a subtraction."""
    return logits if BARRIERS_HOLD else jnp.where(logits == 0, 0, logits)


def label_terms(fold: Fold, operands: Operands, axis: int) -> Sums:
    """Evaluates `fold.at_label` on oriented operands; 0 where the label lies in another piece."""
    if fold.at_label is None or operands.label is None:
        return {}
    inside = jnp.clip(operands.label, 0, operands.wide["logits"].shape[axis] - 1)
    column = jnp.expand_dims(inside, axis)

    def pick(values: Array) -> Array:
        if values.shape[axis] == 1:
            return values
        return jnp.take_along_axis(values, column, axis, mode="promise_in_bounds")

    tile = whole_tile(operands, Math(), axis)._replace(wide=jax.tree.map(pick, operands.wide))
    terms = fold.at_label(tile._replace(column=column, is_label=True))
    held = inside == operands.label
    return {name: jnp.where(held, unfused(term.squeeze(axis)), 0.0) for name, term in terms.items()}


@dataclass(frozen=True)
class XlaBackend:
    """Plain `jnp`, which XLA fuses well on accelerators."""

    axis: int = -1  # negative: where the caller's arrays have their classes
    math: Math = Math()  # noqa: RUF009 (it is immutable)

    on_cpu = one_pass = False

    def pick(self, fold: Fold, operands: Operands) -> Sums:
        return label_terms(fold, oriented(operands, self.axis), self.axis)

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        tile, shift = whole_tile(oriented(operands, self.axis), self.math, self.axis), None
        if fold.peak is not None:
            peak = fold.peak(tile)
            shift = peak.max(self.axis, initial=lowest(peak.dtype))
        terms = fold.terms(tile, None if shift is None else per_row(shift, self.axis))
        return Summary(shift, {name: x.sum(self.axis, x.dtype) for name, x in terms.items()})

    def write(self, write: Write, operands: Operands) -> Array:
        values = write.values(whole_tile(oriented(operands, self.axis), self.math, self.axis))
        return jnp.moveaxis(values.astype(write.dtype), self.axis, -1)

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        summary = self.fold(fold, operands)
        row = prepare(summary, operands.row, self.math)
        return summary, self.write(write, operands._replace(row=row))
