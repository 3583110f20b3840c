"""Matching the mesh axes that an array varies over, which `shard_map` makes part of its type."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def varying_axes(tree: Any) -> frozenset:
    """The mesh axes that any leaf varies over."""
    return axes_of(map(jax.typeof, jax.tree.leaves(tree)))


def axes_of(kinds: Iterable[Any]) -> frozenset:
    """`varying_axes`, for abstract values."""
    return frozenset().union(*(kind.manual_axis_type.varying for kind in kinds))


def vary(tree: Any, axes: Iterable) -> Any:
    """Marks every leaf as varying over `axes`. Differentiation turns this into a sum over them."""
    # The axis of a `vmap` has a name too, but no place in a type.
    wanted = frozenset(axes).intersection(jax.sharding.get_abstract_mesh().manual_axes)

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(wanted - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if wanted else tree


def zeros_of(kind: Any) -> Array:
    """Zeros of an abstract value or a result of `jax.eval_shape`."""
    axes = kind.manual_axis_type.varying if kind.manual_axis_type else ()
    return vary(jnp.zeros(kind.shape, kind.dtype), axes)
