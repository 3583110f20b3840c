"""What the names among a pass's operands mean, so that no back end has to know them."""

from collections.abc import Iterable
from functools import reduce

import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.tiles import Operands, Row, Tile

Wide = dict[str, Array]
"""Arrays with an entry for each row and class."""

LABELS = ("label", "listed")
"""A row's one class id, or its several."""
_COLUMNS = (*LABELS, "exclude", "num_classes")


def operands_of(wide: Wide, row: Row, only: str | None = None) -> Operands:
    """See `FoldClasses` for `only`."""
    if only is not None:
        wide = {"logits": wide[only]} | {name: wide[name] for name in wide.keys() & {"where"}}
    plain = {name: x for name, x in row.items() if x.ndim < wide["logits"].ndim}
    return Operands(wide, plain, row.get("label"))


def for_entries(row: Row, entries: Array) -> Row:
    """The row, broadcastable to `entries`, which has several for each row."""
    return {name: x[..., None] if 0 < x.ndim < entries.ndim else x for name, x in row.items()}


def in_rows(mask: Array, x: Array, otherwise: Array | int = 0) -> Array:
    """`x` in the rows of the mask, in its own type. It may have further axes."""
    mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
    return jnp.where(mask, x, jnp.asarray(otherwise, x.dtype))


def any_in_row(among: Array, masks: Iterable[Array]) -> Array:
    """Those rows `among` the given in which any mask is true anywhere."""
    each = (mask.any(range(among.ndim, mask.ndim)) for mask in masks)
    return among & reduce(jnp.logical_or, each, jnp.zeros_like(among))


def empty_slot(name: str) -> int:
    """What a row's entry holds where there is no row. It is 1 if the arithmetic divides by it."""
    return int(name in ("temperature", "gain"))


def from_column(row: Row, start: Array | int) -> Row:
    """The row as seen by a piece whose first class is `start`."""
    moved: Row = {name: row[name] - start for name in _COLUMNS if name in row}
    if "first_column" in row:
        moved["first_column"] = row["first_column"] + start
    return row | moved


def presence(tile: Tile) -> Array | None:
    """Which classes are neither masked nor padding. None stands for all of them."""
    present = tile.wide.get("where")
    if "num_classes" in tile.row:
        real = tile.column < tile.row["num_classes"]
        present = real if present is None else present & real
    return present


def is_scaled(row: Row) -> bool:
    """Whether restating a summary needs the row's options."""
    return "temperature" in row or "softcap" in row


def logits_of(operands: Operands) -> Wide:
    """The wide operands that a mask applies to."""
    return {name: operands.wide[name] for name in ("logits", "teacher") if name in operands.wide}


def without_mask(operands: Operands, wide: Wide) -> Operands:
    """The operands with some replaced by arrays in which absent classes are -inf already."""
    kept = {name: values for name, values in operands.wide.items() if name != "where"}
    row = {name: leaf for name, leaf in operands.row.items() if name != "num_classes"}
    return Operands(kept | wide, row, operands.label)
