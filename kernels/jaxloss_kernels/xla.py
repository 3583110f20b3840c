"""The XLA back end: a whole array is one tile, and the compiler fuses the passes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.tiles import (
    Fold,
    Math,
    Operands,
    Prepare,
    Summary,
    Tile,
    Write,
    lowest,
    presence,
)


def whole_tile(operands: Operands, math: Math) -> Tile:
    """All of the operands as one tile."""
    shape = operands.wide["logits"].shape
    column = lax.broadcasted_iota(jnp.int32, (1,) * (len(shape) - 1) + shape[-1:], len(shape) - 1)
    row = jax.tree.map(lambda leaf: leaf[..., None] if leaf.ndim else leaf, operands.row)
    is_label = False if operands.label is None else column == operands.label[..., None]
    return Tile(operands.wide, row, column, is_label, math)


def row_maximum(values: Array) -> Array:
    return values.max(-1, initial=lowest(values.dtype))


def row_sum(values: Array) -> Array:
    return values.sum(-1, dtype=values.dtype)


def without_mask(operands: Operands, wide: dict[str, Array]) -> Operands:
    """The operands with some replaced by arrays in which absent classes are -inf already."""
    kept = {name: values for name, values in operands.wide.items() if name != "where"}
    row = {name: leaf for name, leaf in operands.row.items() if name != "num_classes"}
    return Operands(kept | wide, row, operands.label)


def logits_of(operands: Operands) -> dict[str, Array]:
    """The wide operands that a mask applies to."""
    return {name: operands.wide[name] for name in ("logits", "teacher") if name in operands.wide}


@dataclass(frozen=True)
class XlaBackend:
    """Plain `jnp`, which XLA fuses well on accelerators."""

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        tile = whole_tile(operands, Math())
        shift = None if fold.peak is None else row_maximum(fold.peak(tile))
        terms = fold.terms(tile, None if shift is None else shift[..., None])
        return Summary(shift, {name: row_sum(term) for name, term in terms.items()})

    def write(self, write: Write, operands: Operands) -> Array:
        return write.values(whole_tile(operands, Math())).astype(write.dtype)

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        summary = self.fold(fold, operands)
        row = prepare(summary, operands.row, Math())
        return summary, self.write(write, operands._replace(row=row))


def differentiable(operands: Operands) -> Operands:
    """Operands on which JAX's own differentiation of `XlaBackend` gives the right derivatives.

    NaN and +inf are zeroed, or they would leak out of dropped rows; a counted row that holds one
    is poisoned through its weight. Masks are added, so a masked target keeps its gradient.
    """
    clean = {
        name: values if name == "where" else jnp.where(values < jnp.inf, values, 0)
        for name, values in operands.wide.items()
    }
    operands = operands._replace(wide=clean)
    present = presence(whole_tile(operands, Math()))
    if present is None:
        return operands
    mask = jnp.where(present, 0.0, -jnp.inf)
    return without_mask(operands, {name: x + mask for name, x in logits_of(operands).items()})
