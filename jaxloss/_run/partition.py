"""One pass of the fused head as its source takes it: on one device, with the rows on one axis."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from jaxloss._inputs.stored import cast_before_gathered, sent_as
from jaxloss._inputs.table import TABLE, Per, described, kind_of
from jaxloss._layout.observed import TracedHead
from jaxloss._layout.padding import of_one_width
from jaxloss._layout.shards import Shards
from jaxloss._layout.split import CLASSES, Roles, Split, roles_of, roles_per
from jaxloss_kernels.operands import from_column
from jaxloss_kernels.source import Arrays
from jaxloss_kernels.tiles import Row
from jaxloss_kernels.varying import vary, varying_axes

Pass = Callable[..., Any]
"""Takes the source's arrays, the row and maybe more. Its trees' leaves have the table's axes if
they have an input's name, and otherwise the rows' or none."""


def _map_named(function: Callable[[Any, Per, Array], Any], tree: Any) -> Any:
    def visit(path: Any, x: Array) -> Any:
        name = getattr(path[-1], "key", "") if path else ""
        if kind_of(name) in TABLE and (per := described(name).per) not in (Per.CALL, Per.ROW):
            return function(name, per, x)
        return function(name, Per.ROW if x.ndim else Per.CALL, x)

    return jax.tree.map_with_path(visit, tree)


def on_flat_rows(function: Pass, arrays: Arrays, *rest: Any) -> Any:
    rows = arrays["hidden"].shape[:-1]

    def reshaped(axes: int, shape: tuple[int, ...], tree: Any) -> Any:
        def leaf(_: Any, per: Per, x: Array) -> Array:
            has_rows = per in (Per.ROW, Per.STATE, Per.LOGIT)
            return x.reshape(*shape, *x.shape[axes:]) if has_rows else x

        return _map_named(leaf, tree)

    flat = reshaped(len(rows), (math.prod(rows),), (arrays, *rest))
    return reshaped(1, rows, function(*flat))


def on_each_device(
    function: Pass,
    split: Split,
    mesh: AbstractMesh,
    head: TracedHead,
    like: Any,
    arrays: Arrays,
    row: Row,
    *rest: Any,
) -> Any:
    """Splits a pass whose results are `like` these. Parts of a gradient are summed."""
    shards, rank = Shards(split.batch, split(CLASSES)), arrays["hidden"].ndim - 1

    def roles(name: Any, per: Per) -> Roles:
        return roles_per(per, rank, name in head.transposed)

    specs = partial(_map_named, lambda name, per, _: split.spec(roles(name, per)))

    def summed(name: Any, per: Per, x: Array) -> Array:
        own = [axis for role in roles(name, per) for axis in split(role)]
        parts = tuple(axis for axis in split.names if axis in varying_axes(x) - {*own})
        # As the plain formula sends it. Float16 would underflow before a loss scale reaches it.
        if parts and name in arrays and arrays[name].dtype == jnp.bfloat16:
            x = x.astype(jnp.bfloat16)
        return vary(lax.psum(x, parts), own)

    def local(sent: Arrays, row: Row, *rest: Any) -> Any:
        width = sent["head"].shape[roles("head", Per.HEAD).index(CLASSES)]
        own = {name: x.astype(arrays[name].dtype) for name, x in sent.items()}
        own, (row, rest) = shards.spread(own, (row, rest))
        row = from_column(row, shards.first_column(width))
        return _map_named(summed, function(own, row, *rest))

    sent = {name: x.astype(sent_as(name, x, head.operand_type)) for name, x in arrays.items()}
    sent = of_one_width(sent, roles_of(sent, head.transposed)) if split(CLASSES) else sent
    operands = cast_before_gathered(sent), row, *rest
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            local, in_specs=specs(operands), out_specs=specs(like), axis_names={*mesh.auto_axes}
        )(*operands)
        return jax.tree.map(lambda x, kind: x.astype(kind.dtype), results, like)
