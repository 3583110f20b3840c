"""Running a call on each device's share of it, wherever the caller stands."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxloss._inputs.stored import cast_before_gathered, sent_as
from jaxloss._inputs.table import Inputs, Per, described
from jaxloss._layout import AnyMesh, MeshLayout, PlacedLayout, axis_names, checked_layout, is_mapped
from jaxloss._layout.mapped import check_shards
from jaxloss._layout.on_devices import OnDevices
from jaxloss._layout.padding import of_one_width, padded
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
    with_head_in_place,
)
from jaxloss_kernels.varying import vary

Local = Callable[[Shards, Inputs], Any]


def distribute(
    local: Local,
    inputs: Inputs,
    results: Any,
    layout: MeshLayout | None,
    transposed: frozenset[str] = frozenset(),
    operand_type: DTypeLike | None = None,
) -> Any:
    """Runs `local` on each device's share of canonical `inputs`.

    `results` is a pytree of `Per`, a prefix of what `local` returns. Each device must hold the
    whole of a result that is `Per.CALL`.
    """
    mesh: AnyMesh = mesh_around(inputs)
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
    callers, split = split, split if given else with_head_in_place(split, inputs, roles, mesh)

    # Without a layout, only the compiler knows how Auto axes split the arrays.
    known = mesh.explicit_axes + (mesh.auto_axes if given else ())
    taken = tuple(name for name in known if _can_map(mesh, name))

    counts = {role: split.ways(role, mesh) for role in sizes}
    # No shard is left empty: JAX loses the types of empty arrays, and its compiler can crash.
    missing = {role: -size % counts[role] if size else counts[role] for role, size in sizes.items()}
    extra = {role: count for role, count in missing.items() if count}
    if CLASSES in extra and mapped(CLASSES):
        raise ValueError(
            f"layout cannot split this shard's {sizes[CLASSES]} classes {counts[CLASSES]} ways "
            "further; pad them outside shard_map and pass num_classes"
        )

    def roles_of_result(per: Per) -> Roles:
        return roles_per(per, len(sizes) - 1)

    def unpadded(per: Per, result: Array) -> Array:
        whole: Any = roles_of_result(per)
        even = tuple(None if role in extra else role for role in whole)
        result = _resharded(result, mesh, callers.spec(even))
        return result if even == whole else result[tuple(slice(sizes[each]) for each in whole)]

    inputs = of_one_width(inputs, roles) if counts.get(CLASSES, 1) > 1 else inputs
    inputs = padded(cast_before_gathered(inputs) if mesh.auto_axes else inputs, roles, extra)
    roles = roles_of(inputs, transposed)
    # A class axis of one device would cost a second pass over the logits, to merge nothing.
    real = split.only(lambda name: name in taken and mesh.shape[name] > 1)
    specs = {name: _spec_of(name, x, real, roles[name]) for name, x in inputs.items()}

    def on_device(automatic: bool, inputs: Inputs) -> Any:
        shards = Shards(mapped.batch + real.batch, mapped(CLASSES) + real(CLASSES), automatic)
        return local(shards, jax.tree.map(_reduced_as_varying, inputs))

    out_specs = jax.tree.map(lambda per: real.spec(roles_of_result(per)), results)
    run = OnDevices(on_device, mesh, frozenset(taken), specs, out_specs)
    inputs = {
        name: _sent(x, sent_as(name, x, operand_type), mesh, specs[name], given)
        for name, x in inputs.items()
    }
    # The layout may name a `vmap`'s own axis, which another `vmap` would not have.
    found = run.as_it_stands(inputs) if mapped.names else run(inputs)
    return jax.tree.map(
        lambda per, tree: jax.tree.map(partial(unpadded, per), tree), results, found
    )


def mesh_around(inputs: Inputs) -> AbstractMesh:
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


def _spec_of(name: str, x: Array, split: Split, roles: Roles) -> PartitionSpec:
    """Where a `reduced` array's gradient has a part on each device, the caller sums them."""
    own = {axis for role in roles for axis in split(role)}
    summed = {*split.names} - own if described(name).reader == "source" else set()
    return split.spec(roles).update(reduced=jax.typeof(x).sharding.spec.reduced & summed)


def _reduced_as_varying(x: Array) -> Array:
    return vary(x, jax.typeof(x).manual_axis_type.reduced)


def _sent(x: Array, dtype: DTypeLike, mesh: AnyMesh, spec: PartitionSpec, given: bool) -> Array:
    """`x` where `spec` wants it, moved as `dtype`. Its gradient comes back in its own type."""
    if dtype == x.dtype:
        return _resharded(x, mesh, spec)

    @jax.custom_jvp
    def narrowly(x: Array) -> Array:
        moved = _resharded(x.astype(dtype), mesh, spec)
        if given and mesh.auto_axes:
            on_auto = NamedSharding(mesh, _only(spec, mesh.auto_axes).update(reduced=frozenset()))
            moved = lax.with_sharding_constraint(lax.optimization_barrier(moved), on_auto)
        return moved.astype(x.dtype)

    narrowly.defjvp(lambda at, along: (narrowly(*at), _resharded(along[0], mesh, spec)))
    return narrowly(x)


def _only(spec: PartitionSpec, axes: tuple[str, ...]) -> PartitionSpec:
    kept = [tuple(n for n in axis_names(entry) if n in axes) or None for entry in spec.partitions]
    return spec.update(partitions=kept)


def _resharded(x: Array, mesh: AnyMesh, spec: PartitionSpec) -> Array:
    """The compiler moves arrays over Auto axes unasked, but not over Explicit ones."""
    if not mesh.explicit_axes:
        return x
    return jax.reshard(x, NamedSharding(mesh, _only(spec, mesh.explicit_axes)))
