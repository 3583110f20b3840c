"""Giving a teacher its student's number of columns, where the two are padded differently."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss._inputs.arguments import Arguments
from jaxloss._inputs.checks import Checked, on_host
from jaxloss._inputs.labels import narrowed
from jaxloss._layout import axis_names


def to_students_width(
    student: Arguments, num_classes: Any, name: str, *arrays: tuple[Checked, int]
) -> list[Checked]:
    """Takes the teacher's arrays with their class axes. The first is called `name`."""
    width, own = student.width, arrays[0][0].shape[arrays[0][1]]
    if own == width:
        return [x for x, _ in arrays]
    differ = f"{name} has {own} classes and the student {width}"
    if num_classes is None:
        raise ValueError(f"{differ}; if they are padded differently, pass num_classes")
    if student.classes != width:
        raise ValueError(
            f"{differ}, so their shards hold other classes; pad them alike outside shard_map"
        )
    limit = student.inputs.get("num_classes")
    if limit is not None and not on_host(limit):
        # A limit beyond the teacher's columns has to stay invalid.
        student.put("num_classes", jnp.where(narrowed(limit) > own, width + 1, narrowed(limit)))
    elif student.known_classes > own:
        raise ValueError(
            f"num_classes must be at most the {own} columns of {name}, got {num_classes}"
        )
    return [_resized(x, axis, width) for x, axis in arrays]


@jax.jit(static_argnums=(1, 2))
def _resized(x: Any, axis: int, width: int) -> Any:
    mesh, spec = jax.typeof(x).sharding.mesh, jax.typeof(x).sharding.spec
    if width % math.prod(mesh.shape[name] for name in axis_names(spec[axis])):
        whole = spec.update(partitions=[*spec[:axis], None, *spec[axis + 1 :]])
        x = jax.reshard(x, jax.NamedSharding(mesh, whole))
    ends = [(0, (width - size) * (index == axis), 0) for index, size in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), ends)
