"""Per-row values, side by side in one int32 array.

A TPU pads the last axis to 128 lanes, so a `[rows, 1]` array for each value would take as much
memory, and a copy of its own, as all of them do together.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def pack(columns: Any, rows: int) -> Array:
    """The bits of a pytree's 32-bit leaves, each of which broadcasts to `[rows, 1]`."""
    leaves = jax.tree.leaves(columns)
    shape = (rows, max(len(leaves), 1))
    lane = lax.broadcasted_iota(jnp.int32, shape, 1)
    packed = jnp.zeros(shape, jnp.int32)
    for index, leaf in enumerate(leaves):
        bits = lax.bitcast_convert_type(jnp.broadcast_to(leaf, shape), jnp.int32)
        packed = jnp.where(lane == index, bits, packed)
    return packed


def unpack(packed: Array, like: Any) -> Any:
    """Undoes `pack`. The leaves are `[rows, 1]`, in the types of those of `like`."""
    kinds, structure = jax.tree.flatten(like)
    leaves = [
        lax.bitcast_convert_type(packed, kind.dtype)[:, index : index + 1]
        for index, kind in enumerate(kinds)
    ]
    return jax.tree.unflatten(structure, leaves)
