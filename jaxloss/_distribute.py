"""Running a call on each device's share of it, wherever the caller stands."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding

from jaxloss._arguments import Inputs
from jaxloss._layout import AnyMesh, AxisNames, MeshLayout, PlacedLayout, checked_layout, is_mapped
from jaxloss._layout_mapped import check_shards
from jaxloss._layout_nested import nested_shard_map
from jaxloss._layout_padding import padded
from jaxloss._layout_split import (
    CLASSES,
    Roles,
    Split,
    check_names,
    check_rank,
    check_types,
    roles_of,
    sizes_of,
    split_in_types,
)
from jaxloss._shards import Shards
from jaxloss_kernels.varying import varying_axes

Local = Callable[[Shards, Inputs], Any]


def distribute(
    local: Local,
    inputs: Inputs,
    layout: MeshLayout | None,
    transposed: frozenset[str] = frozenset(),
) -> Any:
    """Runs `local` on each device's share of canonical `inputs`.

    Its results are scalars, or have the rows' shape or the logits'. Where the inputs have no
    classes, they are totals over all rows.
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
    check_shards(mapped, inputs, roles)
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

    def unpadded(result: Array) -> Array:
        whole = _result_roles(sizes).get(result.ndim, ())
        even = tuple(None if role in extra else role for role in whole)
        result = _resharded(result, mesh, split, even)
        return result if even == whole else result[tuple(slice(sizes[each]) for each in whole)]

    inputs = padded(inputs, roles, extra)
    roles = roles_of(inputs, transposed)
    results = (
        _map(local, shards, inputs, roles, mesh, taken, split) if taken else local(shards, inputs)
    )
    return jax.tree.map(unpadded, results)


def _map(
    local: Local,
    outer: Shards,
    inputs: Inputs,
    roles: dict[str, Roles],
    mesh: AnyMesh,
    taken: AxisNames,
    split: Split,
) -> Any:
    """`shard_map` over the mesh axes `taken`, of inputs that `split` divides."""
    # A class axis of one device would cost a second pass over the logits, to merge nothing.
    split = split.only(lambda name: mesh.shape[name] > 1)
    shards = Shards(outer.batch + split.batch, outer.classes + split(CLASSES), outer.automatic)
    by_rank = _result_roles(sizes_of(inputs, roles))

    def of_rank(rank: int, result: Array) -> Array | None:
        return result if rank == (result.ndim if result.ndim in by_rank else 0) else None

    # `out_specs` is needed before the results are known, so they come back sorted by rank.
    def on_device(inputs: Inputs) -> dict[int, Any]:
        results = local(shards, inputs)
        return {rank: jax.tree.map(partial(of_rank, rank), results) for rank in by_rank}

    shard_map: Any = nested_shard_map if varying_axes(inputs) else jax.shard_map
    mapped = shard_map(
        on_device,
        mesh=mesh,
        in_specs=({name: split.spec(roles[name]) for name in inputs},),
        out_specs={rank: split.spec(kind) for rank, kind in by_rank.items()},
        axis_names=frozenset(taken),
    )
    sorted_results = mapped({n: _resharded(x, mesh, split, roles[n]) for n, x in inputs.items()})
    return jax.tree.map(
        lambda *places: next(x for x in places if x is not None),
        *sorted_results.values(),
        is_leaf=lambda x: x is None,
    )


def _result_roles(sizes: dict[int, int]) -> dict[int, tuple[int, ...]]:
    """By rank. A result of any other rank is a total, which every device holds."""
    rows = tuple(range(len(sizes) - 1))
    kinds = [(), rows, (*rows, CLASSES)] if CLASSES in sizes else [()]
    return {len(kind): kind for kind in kinds}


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
