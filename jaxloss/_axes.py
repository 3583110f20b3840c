"""Between the caller's class axes and the canonical form, which has one class axis, last."""

import math

import jax.numpy as jnp
from jax import Array

from jaxloss._arguments import Inputs

WIDE = ("logits", "targets", "teacher", "where")
"""The inputs with an entry per row and class."""


def row_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def class_width(shape: tuple[int, ...], axes: tuple[int, ...]) -> int:
    return math.prod(shape[axis] for axis in axes)


def classes_last(inputs: Inputs, axes: tuple[int, ...]) -> Inputs:
    if "logits" not in inputs:
        return inputs
    shape = inputs["logits"].shape

    def move(x: Array) -> Array:
        if class_width(x.shape, axes) != 1:
            x = jnp.broadcast_to(x, [shape[i] if i in axes else n for i, n in enumerate(x.shape)])
        moved = jnp.moveaxis(x, axes, tuple(range(-len(axes), 0)))
        return moved.reshape(*row_shape(x.shape, axes), class_width(x.shape, axes))

    return {name: move(x) if name in WIDE else x for name, x in inputs.items()}


def classes_back(x: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Undoes `classes_last` for an array that had `shape`."""
    unfolded = x.reshape(x.shape[:-1] + tuple(shape[axis] for axis in axes))
    return jnp.moveaxis(unfolded, tuple(range(-len(axes), 0)), axes)
