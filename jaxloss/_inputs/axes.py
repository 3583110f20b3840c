"""Between the caller's logits and their canonical form, which has one class axis, last."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxloss._inputs.table import Inputs, Per, described
from jaxloss._layout import axis_names


def row_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def class_width(shape: tuple[int, ...], axes: tuple[int, ...]) -> int:
    return math.prod(shape[axis] for axis in axes)


def original_axis(rows: int, axes: tuple[int, ...]) -> int:
    """Where the classes stood among `rows` row axes, counted from the end."""
    adjacent = axes and axes == tuple(range(axes[0], axes[0] + len(axes)))
    return axes[0] - rows - 1 if adjacent else -1


def classes_last(inputs: Inputs, axes: tuple[int, ...]) -> Inputs:
    wide = {name: x for name, x in inputs.items() if described(name).per is Per.LOGIT}

    def move(x: Array) -> Array:
        if class_width(x.shape, axes) != 1:
            shape = jnp.broadcast_shapes(*(each.shape for each in wide.values()))
            x = jnp.broadcast_to(x, [shape[i] if i in axes else n for i, n in enumerate(x.shape)])
        moved = jnp.moveaxis(x, axes, tuple(range(-len(axes), 0)))
        merged = sum((axis_names(_spec(x)[axis]) for axis in axes), ())
        return _with_classes(moved, len(axes), [class_width(x.shape, axes)], [merged or None])

    return inputs | jax.tree.map(move, wide)


def classes_back(x: Array, like: Array, axes: tuple[int, ...]) -> Array:
    """Undoes `classes_last` for an array that was like `like`."""
    sizes, spec = ([each[axis] for axis in axes] for each in (like.shape, _spec(like)))
    return jnp.moveaxis(_with_classes(x, 1, sizes, spec), tuple(range(-len(axes), 0)), axes)


def _spec(x: Array) -> tuple[Any, ...]:
    """The Explicit mesh axes that split each axis."""
    return (*jax.typeof(x).sharding.spec.partitions, *(None,) * x.ndim)[: x.ndim]


def _with_classes(x: Array, count: int, sizes: list[int], spec: list[Any]) -> Array:
    """Reshapes the last `count` axes. On an Explicit mesh, that needs their new `spec`."""
    if count == len(sizes):
        return x
    rows, mesh = x.ndim - count, jax.typeof(x).sharding.mesh
    sharding = NamedSharding(mesh, PartitionSpec(*_spec(x)[:rows], *spec))
    return x.reshape(*x.shape[:rows], *sizes, out_sharding=sharding if mesh.explicit_axes else None)
