"""Arithmetic that uses every part of the back-end contract, and the kernel's regimes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, class_ids, normal, uniform

from jaxloss_kernels.tiles import Fold, Math, Operands, Summary, Tile, Write


def _peak(tile):
    logits = tile.wide["logits"].astype(jnp.float32) * tile.row["gain"]
    return jnp.where(tile.wide["mask"], logits, -jnp.inf) if "mask" in tile.wide else logits


def _weigh(x, shift, math):
    return math.exp(x - jnp.where(shift == -jnp.inf, 0, shift))


def _terms(tile, shift):
    return {
        "total": _weigh(_peak(tile), shift, tile.math),
        # Exact, and different if any column is skipped, repeated or misnumbered.
        "columns": (tile.column & 1023) + 1 + tile.is_label * tile.column,
    }


def _rescale(summary, shift, row, math):
    return summary.sums | {"total": summary.sums["total"] * _weigh(summary.shift, shift, math)}


def _prepare(summary, row, math):
    return row | {"offset": row["offset"] + summary.shift + math.log1p(summary.sums["total"])}


def _values(tile):
    values = _peak(tile) - tile.row["offset"] + jnp.where(tile.is_label, 8, tile.column & 3)
    return values + tile.wide["extra"].astype(jnp.float32) if "extra" in tile.wide else values


FOLD = Fold("probe", _terms, _peak, _rescale)


class PlainBackend:
    """The contract on whole arrays."""

    def _tile(self, operands):
        wide, row, label = operands
        column = jnp.arange(wide["logits"].shape[1])
        row = jax.tree.map(lambda x: x[..., None], row)
        return Tile(wide, row, column, column == label[:, None], Math())

    def fold(self, fold, operands):
        tile = self._tile(operands)
        shift = fold.peak(tile).max(1)
        return Summary(shift, jax.tree.map(lambda x: x.sum(1), fold.terms(tile, shift[:, None])))

    def write(self, write, operands):
        return write.values(self._tile(operands)).astype(write.dtype)

    def fold_and_write(self, fold, prepare, write, operands):
        summary = self.fold(fold, operands)
        row = prepare(summary, operands.row, Math())
        return summary, self.write(write, operands._replace(row=row))


class Probe(NamedTuple):
    """A call of a back end."""

    rows: int
    classes: int
    dtype: str = "bfloat16"
    method: str = "fold_and_write"
    mask: str = ""  # "full", "row" for [1, classes] or "column" for [rows, 1]
    extra: str = ""  # the type of a second wide operand
    result: str = ""  # the result's type, if not the logits'

    def operand_types(self):
        shape, like = (self.rows, self.classes), jax.ShapeDtypeStruct
        wide = {"logits": like(shape, self.dtype)}
        if self.mask:
            shapes = {"full": shape, "row": (1, self.classes), "column": (self.rows, 1)}
            wide["mask"] = like(shapes[self.mask], bool)
        if self.extra:
            wide["extra"] = like(shape, self.extra)
        row = {"gain": like((), "float32"), "offset": like(shape[:1], "float32")}
        return Operands(wide, row, like(shape[:1], "int32"))

    def operands(self, seed=0):
        wide = {
            name: normal(seed + index, like.shape, np.float32, scale=2.0) > -1
            if like.dtype == bool
            else normal(seed + index, like.shape, like.dtype, scale=2.0)
            for index, (name, like) in enumerate(self.operand_types().wide.items())
        }
        row = {"gain": uniform(seed, ()), "offset": normal(seed, self.rows)}
        return Operands(wide, row, class_ids(seed, self.rows, self.classes, ignored=0.2))

    def run(self, backend, operands):
        write = Write(_values, jnp.dtype(self.result or self.dtype), replaces="logits")
        passes = {"fold": [FOLD], "write": [write], "fold_and_write": [FOLD, _prepare, write]}
        return getattr(backend, self.method)(*passes[self.method], operands)


def assert_same(actual, expected):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert found.dtype == wanted.dtype
        if found.dtype == jnp.int32:
            np.testing.assert_array_equal(found, wanted)
        else:
            assert_close(found, wanted)


def plainly(probe):
    return jax.jit(lambda operands: probe.run(PlainBackend(), operands))


REGIMES = {
    "one element": Probe(1, 1, "float32"),
    "a thread per row": Probe(131, 7, "float32", mask="full"),
    "part of a warp per row": Probe(37, 47, "float16", mask="row"),
    "short runs": Probe(37, 44, mask="column"),
    "a warp per row": Probe(9, 1000, extra="float32", mask="row"),
    "odd ends on few lanes": Probe(35, 131, mask="full"),
    "two warps per row": Probe(9, 2001, "float16"),
    "a block per row": Probe(2, 8192),
    "shared memory": Probe(9, 20001, mask="full", extra="bfloat16"),
    "a cluster": Probe(3, 50257, mask="row"),
    "the largest cluster": Probe(2, 128256, "float32", result="bfloat16"),
    "read twice": Probe(2, 300001, "float32"),
    "few wide rows": Probe(2, 32000, method="fold"),
    "narrow fold": Probe(131, 10, method="fold"),
    "wide fold": Probe(3, 50257, method="fold"),
    "narrow write": Probe(131, 10, method="write"),
    "wide write": Probe(3, 50257, method="write", extra="float16"),
}
