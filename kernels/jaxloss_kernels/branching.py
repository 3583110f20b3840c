"""Branching at run time, between a usual way and one that mends it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array


@jax.custom_batching.custom_vmap
def everywhere(holds: Array) -> Array:
    """One answer for a whole `vmap`, whose `cond` would run both ways and loop fail `checkify`."""
    return holds.all()


everywhere.def_vmap(lambda size, is_batched, holds: (everywhere(holds), False))


def rarely(branch: Callable[[], Any]) -> Callable[[], Any]:
    """Marks a branch that ordinary input never takes, for profiles and counts."""
    return jax.named_scope("rarely")(branch)
