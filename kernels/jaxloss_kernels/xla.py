"""The XLA back end: a whole array is one tile, and the compiler fuses the passes."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.operands import logits_of
from jaxloss_kernels.rounding import pinned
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


def selected(fold: Fold, tile: Tile, axis: int = -1) -> Sums:
    """`fold.at_label` by a select and a sum, which reads the whole tile."""
    terms = {} if fold.at_label is None else fold.at_label(tile)
    return {name: jnp.where(tile.is_label, x, 0).sum(axis) for name, x in terms.items()}


@dataclass(frozen=True)
class XlaBackend:
    """Plain `jnp`, which XLA fuses well on accelerators."""

    axis: int = -1  # negative: where the caller's arrays have their classes
    math: Math = Math()  # noqa: RUF009 (it is immutable)

    on_cpu = one_pass = False

    def fuses(self, write: Write, logits: Array) -> bool:
        return False

    def pinned(self, logits: Array) -> Array:
        """The same bits in every pass."""
        return pinned(logits)

    def tile(self, operands: Operands, math: Math) -> Tile:
        logits = jax.tree.map(self.pinned, logits_of(operands))
        operands = oriented(operands._replace(wide=operands.wide | logits), self.axis)
        return whole_tile(operands, math, self.axis)

    def pick(self, fold: Fold, operands: Operands) -> Sums:
        return self.label_terms(fold, oriented(operands, self.axis))

    def label_terms(self, fold: Fold, operands: Operands) -> Sums:
        """`pick`, for oriented operands."""
        if fold.at_label is None or operands.label is None:
            return {}
        inside = jnp.clip(operands.label, 0, operands.wide["logits"].shape[self.axis] - 1)
        column = jnp.expand_dims(inside, self.axis)

        def pick(values: Array) -> Array:
            if values.shape[self.axis] == 1:
                return values
            return jnp.take_along_axis(values, column, self.axis, mode="promise_in_bounds")

        wide = jax.tree.map(pick, operands.wide)
        wide["logits"] = self.pinned(wide["logits"])
        tile = whole_tile(operands, Math(), self.axis)
        terms = fold.at_label(tile._replace(wide=wide, column=column, is_label=True))
        held = inside == operands.label
        return {name: jnp.where(held, x.squeeze(self.axis), 0.0) for name, x in terms.items()}

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        tile, shift = self.tile(operands, self.math), None
        if fold.peak is not None:
            peak = fold.peak(tile)
            shift = peak.max(self.axis, initial=lowest(peak.dtype))
        terms = fold.terms(tile, None if shift is None else per_row(shift, self.axis))
        return Summary(shift, {name: x.sum(self.axis, x.dtype) for name, x in terms.items()})

    def write(self, write: Write, operands: Operands) -> Array:
        values = write.values(self.tile(operands, self.math))
        return jnp.moveaxis(values.astype(write.dtype), self.axis, -1)

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        summary = self.fold(fold, operands)
        row = prepare(summary, operands.row, self.math)
        return summary, self.write(write, operands._replace(row=row))
