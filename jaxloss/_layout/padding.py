"""Padding rows and classes until the mesh divides them, in ways that change no result."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._inputs.labels import narrowed
from jaxloss._inputs.table import Inputs, described
from jaxloss._layout import axis_names
from jaxloss._layout.split import CLASSES, Roles, sizes_of
from jaxloss_kernels.sizes import resized
from jaxloss_kernels.varying import varying_axes


def padded(inputs: Inputs, roles: dict[str, Roles], extra: dict[int, int]) -> Inputs:
    """With `extra[role]` dropped rows or absent classes at the end of each axis."""
    sizes = sizes_of(inputs, roles)
    rows = tuple(sorted(role for role in sizes if role != CLASSES))
    needed = {described(name).fill_needs for name in inputs}
    if extra.keys() - {CLASSES} and "weights" in needed:
        inputs = {"weights": jnp.ones([sizes[role] for role in rows], bool)} | inputs
        roles = roles | {"weights": rows}
    if CLASSES in extra and "num_classes" in needed:
        width = sizes[CLASSES]
        limit = narrowed(inputs.get("num_classes", jnp.int32(width)))
        # A limit beyond the real columns has to stay invalid.
        inputs = inputs | {
            "num_classes": jnp.where(limit > width, width + extra[CLASSES] + 1, limit)
        }

    def pad(name: str, x: Array) -> Array:
        widths = [(0, 0 if role is None else extra.get(role, 0)) for role in roles.get(name, ())]
        if not any(after for _, after in widths):
            return x
        if x.size == 0 and varying_axes(x):
            # The gradient of padding an empty shard crashes the compiler of JAX 0.11.
            shape = [size + after for size, (_, after) in zip(x.shape, widths, strict=True)]
            return jnp.full_like(x, described(name).fill, shape=shape)
        return jnp.pad(x, widths, constant_values=described(name).fill)

    return {name: pad(name, x) for name, x in inputs.items()}


def of_one_width(inputs: Inputs, roles: dict[str, Roles]) -> Inputs:
    """Shards of a teacher and of its student hold the same classes only if they are as wide."""
    width = sizes_of(inputs, roles)[CLASSES]
    own = {name: x for name, x in inputs.items() if described(name).own_width}
    return inputs | {
        name: at_width(x, roles[name].index(CLASSES), width) for name, x in own.items()
    }


def at_width(x: Array, axis: int, width: int) -> Array:
    """`resized`, for an array whose Explicit mesh axes may not divide the new width."""
    mesh, spec = jax.typeof(x).sharding.mesh, jax.typeof(x).sharding.spec
    if width % math.prod(mesh.shape[name] for name in axis_names(spec[axis])):
        whole = spec.update(partitions=[*spec[:axis], None, *spec[axis + 1 :]])
        x = jax.reshard(x, jax.NamedSharding(mesh, whole))
    return resized(x, axis, width)
