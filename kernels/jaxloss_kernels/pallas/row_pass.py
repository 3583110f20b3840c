"""One call of a kernel, and the types of what it reads and writes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.tiles import Fold, Math, Operands, Prepare, Row, Summary, Tile, Write

PassResults = tuple[Summary | None, Array | None]
"""The row summaries if the pass folds, and the result if it writes."""


class RowPass(NamedTuple):
    """A fold, a write, or both with `prepare` between them."""

    fold: Fold | None = None
    prepare: Prepare | None = None
    write: Write | None = None


def replaced_operand(row_pass: RowPass, operands: Operands) -> Array | None:
    """The operand whose buffer can hold the result, if there is one."""
    if row_pass.write is None or row_pass.write.replaces is None:
        return None
    operand = operands.wide[row_pass.write.replaces]
    fits = operand.dtype == row_pass.write.dtype and row_pass.write.replaces in full_sized(operands)
    return operand if fits else None


def full_sized(operands: Operands) -> dict[str, Array]:
    """The wide operands that are not broadcast."""
    shape = operands.wide["logits"].shape
    return {name: array for name, array in operands.wide.items() if array.shape == shape}


def survey(row_pass: RowPass, operands: Operands) -> tuple[Summary | None, int]:
    """Traces the pass on one element: its summary's type, and the operations to plan for."""
    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct((), array.dtype), operands)
    wide, row, label = types

    def trace(callback: Callable[[Tile], Any]) -> tuple[Any, int]:
        def on_element(wide: Any, row: Row, column: Array, label: Array | None) -> Any:
            return callback(Tile(wide, row, column, label is not None and label == column, Math()))

        column = jax.ShapeDtypeStruct((), jnp.int32)
        jaxpr, result = jax.make_jaxpr(on_element, return_shape=True)(wide, row, column, label)
        return result, len(jaxpr.eqns)

    def summarise(fold: Fold, tile: Tile) -> Summary:
        shift = None if fold.peak is None else fold.peak(tile)
        return Summary(shift, fold.terms(tile, shift))

    summary, operations = (
        trace(functools.partial(summarise, row_pass.fold)) if row_pass.fold else (None, 0)
    )
    if prepare := row_pass.prepare:
        row = jax.eval_shape(lambda summary, row: prepare(summary, row, Math()), summary, row)
    # A loss's fold must add in one order whether or not its gradient is written too.
    if row_pass.write is not None and (row_pass.fold is None or row_pass.fold.peak is None):
        operations = max(operations, trace(row_pass.write.values)[1])
    shape = (len(operands.wide["logits"]), 1)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), summary), operations
