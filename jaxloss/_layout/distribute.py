"""Running a call on each device's share of it, wherever the caller stands."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding

from jaxloss._inputs.table import Inputs, Per
from jaxloss._layout import AnyMesh, MeshLayout, PlacedLayout, checked_layout, is_mapped
from jaxloss._layout.mapped import check_shards
from jaxloss._layout.nested import nested_shard_map
from jaxloss._layout.padding import padded
from jaxloss._layout.shards import Shards
from jaxloss._layout.split import (
    CLASSES,
    Roles,
    Split,
    check_names,
    check_rank,
    check_types,
    roles_of,
    roles_per,
    sizes_of,
    split_in_types,
)
from jaxloss_kernels.varying import varying_axes

Local = Callable[[Shards, Inputs], Any]


def distribute(
    local: Local,
    inputs: Inputs,
    results: Any,
    layout: MeshLayout | None,
    transposed: frozenset[str] = frozenset(),
) -> Any:
    """Runs `local` on each device's share of canonical `inputs`.

    `results` is a pytree of `Per`, a prefix of what `local` returns. Each device must hold the
    whole of a result that is `Per.CALL`.
    """
    mesh: AnyMesh = _mesh_around(inputs)
    if layout is None and mesh.empty:
        return local(Shards(), inputs)
    if isinstance(layout, PlacedLayout):
        mesh = layout.mesh_within(mesh)
    roles = roles_of(inputs, transposed)
    sizes = sizes_of(inputs, roles)
    named = Split.of(MeshLayout() if layout is None else checked_layout(layout))
    if CLASSES not in sizes:
        named = named.only(lambda name: name in named.batch)

    mapped, split = named.only(is_mapped), named.only(lambda name: not is_mapped(name))
    check_shards(mapped, inputs)
    if given := bool(split.names):
        check_names(split, mesh)
        check_rank(split, sizes)
    else:
        split = split_in_types(inputs, roles)
    check_types(split, inputs, roles, given)

    # Without a layout, only the compiler knows how Auto axes split the arrays.
    known = mesh.explicit_axes + (mesh.auto_axes if given else ())
    taken = tuple(name for name in known if _can_map(mesh, name))
    left = {*mesh.explicit_axes, *mesh.auto_axes} - {*taken}
    automatic = any(mesh.shape[name] > 1 for name in left)
    shards = Shards(mapped.batch, mapped(CLASSES), automatic)

    counts = {role: math.prod(mesh.shape[name] for name in split(role)) for role in sizes}
    # No shard is left empty: JAX loses the types of empty arrays, and its compiler can crash.
    missing = {role: -size % counts[role] if size else counts[role] for role, size in sizes.items()}
    extra = {role: count for role, count in missing.items() if count}
    if not taken and not extra:
        return local(shards, inputs)
    if CLASSES in extra and shards.classes:
        raise ValueError(
            f"layout cannot split this shard's {sizes[CLASSES]} classes {counts[CLASSES]} ways "
            "further; pad them outside shard_map and pass num_classes"
        )

    def roles_of_result(per: Per) -> Roles:
        return roles_per(per, len(sizes) - 1)

    def unpadded(per: Per, result: Array) -> Array:
        whole: Any = roles_of_result(per)
        even = tuple(None if role in extra else role for role in whole)
        result = _resharded(result, mesh, split, even)
        return result if even == whole else result[tuple(slice(sizes[each]) for each in whole)]

    inputs = padded(inputs, roles, extra)
    roles = roles_of(inputs, transposed)
    if taken:
        # A class axis of one device would cost a second pass over the logits, to merge nothing.
        real = split.only(lambda name: mesh.shape[name] > 1)
        shards = Shards(shards.batch + real.batch, shards.classes + real(CLASSES), automatic)
        shard_map: Any = nested_shard_map if varying_axes(inputs) else jax.shard_map
        found = shard_map(
            partial(local, shards),
            mesh=mesh,
            in_specs=({name: real.spec(roles[name]) for name in inputs},),
            out_specs=jax.tree.map(lambda per: real.spec(roles_of_result(per)), results),
            axis_names=frozenset(taken),
        )({name: _resharded(x, mesh, real, roles[name]) for name, x in inputs.items()})
    else:
        found = local(shards, inputs)
    return jax.tree.map(
        lambda per, tree: jax.tree.map(partial(unpadded, per), tree), results, found
    )


def _mesh_around(inputs: Inputs) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in inputs.values()]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _can_map(mesh: AnyMesh, name: str) -> bool:
    """False for an Explicit axis that splits the batch of a `vmap`, which only trying reveals."""
    try:
        jax.eval_shape(
            jax.shard_map(tuple, mesh=mesh, in_specs=(), out_specs=(), axis_names={name})
        )
    except ValueError:
        return False
    return True


def _resharded(x: Array, mesh: AnyMesh, split: Split, roles: Roles) -> Array:
    """The compiler moves arrays over Auto axes unasked, but not over Explicit ones."""
    if not mesh.explicit_axes:
        return x
    spec = split.only(lambda name: name in mesh.explicit_axes).spec(roles)
    return jax.reshard(x, NamedSharding(mesh, spec))
