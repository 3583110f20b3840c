"""Checking a teacher that is padded to another number of columns than its student."""

from typing import Any

import jax.numpy as jnp

from jaxloss._inputs.arguments import Arguments
from jaxloss._inputs.checks import on_host
from jaxloss._inputs.labels import narrowed


def allow_width(student: Arguments, num_classes: Any, name: str, own: int) -> None:
    """`own` is the width of the teacher's argument `name`."""
    if own == (width := student.width):
        return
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
