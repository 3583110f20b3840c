"""Which mesh axes split which axes of a call's canonical inputs."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
from jax import Array
from jax.export import is_symbolic_dim
from jax.sharding import PartitionSpec

from jaxloss._inputs.table import Inputs, Per, described, is_parameter, public_name
from jaxloss._layout import AnyMesh, AxisNames, MeshLayout, axis_names

CLASSES = -1
Roles = tuple[int | None, ...]
"""For each axis of an array: which row axis it is, `CLASSES`, or None if it is never split."""


def roles_per(per: Per, rows: int, transposed: bool = False) -> Roles:
    """Of an input or a result, in a call with this many row axes."""
    return {
        Per.CALL: (),
        Per.SHARED: (),
        Per.ROW: (*range(rows),),
        Per.CLASS: (CLASSES,),
        Per.LOGIT: (*range(rows), CLASSES),
        Per.STATE: (*range(rows), None),
        Per.HEAD: (CLASSES, None) if transposed else (None, CLASSES),
    }[per]


def roles_of(inputs: Inputs, transposed: frozenset[str]) -> dict[str, Roles]:
    wide = [x for name, x in inputs.items() if described(name).per in (Per.LOGIT, Per.STATE)]
    rows = wide[0].ndim - 1 if wide else max(x.ndim for x in inputs.values())

    def roles(name: str, x: Array) -> Roles:
        per = described(name).per
        full = (*roles_per(per, rows, name in transposed), *(None,) * x.ndim)[: x.ndim]
        if per is not Per.LOGIT or x.dtype != bool:
            return full
        # A mask is broadcast along its axes of size 1.
        return tuple(None if size == 1 else role for role, size in zip(full, x.shape, strict=True))

    return {name: roles(name, x) for name, x in inputs.items()}


def sizes_of(inputs: Inputs, roles: dict[str, Roles]) -> dict[int, int]:
    """The length of each row axis, and of the class axis if there is one."""
    shapes = {name: x.shape for name, x in inputs.items() if not described(name).own_width}
    pairs = (pair for name in shapes for pair in zip(roles[name], shapes[name], strict=True))
    return {role: size for role, size in pairs if role is not None}


def are_counted(sizes: Iterable[int]) -> bool:
    """Whether none is 0, or left open by `jax.export`."""
    return not any(is_symbolic_dim(size) or size == 0 for size in sizes)


class Split(NamedTuple):
    """The mesh axes that split each role."""

    axes: dict[int, AxisNames]

    @classmethod
    def of(cls, layout: MeshLayout) -> "Split":
        return cls({**dict(enumerate(layout._rows)), CLASSES: layout._classes})

    def __call__(self, role: int | None) -> AxisNames:
        return () if role is None else self.axes.get(role, ())

    @property
    def batch(self) -> AxisNames:
        return sum((self(role) for role in sorted(self.axes) if role != CLASSES), ())

    @property
    def names(self) -> AxisNames:
        return self.batch + self(CLASSES)

    def only(self, keep: Callable[[str], bool]) -> "Split":
        return Split({role: tuple(filter(keep, names)) for role, names in self.axes.items()})

    def ways(self, role: int, mesh: AnyMesh) -> int:
        return math.prod(mesh.shape[name] for name in self(role))

    def gathering_less(self, sizes: dict[int, int], mesh: AnyMesh) -> "Split":
        """Where the head's rows and classes share a mesh axis, the fewer give it up."""
        shared = {*self.batch} & {*self(CLASSES)}
        apart = self.only(lambda name: name not in shared)
        *rows, classes = (
            sizes[role] / apart.ways(role, mesh) for role in (*range(len(sizes) - 1), CLASSES)
        )
        of_rows, of_classes = (apart, self) if math.prod(rows) < classes else (self, apart)
        return Split(of_rows.axes | {CLASSES: of_classes(CLASSES)})

    def spec(self, roles: Roles) -> PartitionSpec:
        return PartitionSpec(*(self(role) or None for role in roles))


def check_names(split: Split, mesh: AnyMesh) -> None:
    for name in split.names:
        if name in mesh.axis_names:
            continue
        if not mesh.empty:
            raise ValueError(f"layout names the axis {name!r}, but the mesh has {mesh.axis_names}")
        raise ValueError(
            f"layout names the axis {name!r}, but the arrays are on no mesh; call under "
            "jax.set_mesh, inside shard_map or pmap, or through jaxloss.parallelize"
        )


def check_rank(split: Split, sizes: dict[int, int]) -> None:
    for role, names in split.axes.items():
        if names and role not in sizes:
            raise ValueError(
                f"layout splits row axis {role} over {names}, but the arrays have "
                f"{len(sizes.keys() - {CLASSES})} row axes; give batch no more entries than that"
            )


def _typed_axes(inputs: Inputs, roles: dict[str, Roles]) -> Iterator[tuple[str, int, AxisNames]]:
    """Each input's name, with each of its roles and the Explicit mesh axes that split it."""
    for name, x in inputs.items():
        for role, entry in zip(roles[name], jax.typeof(x).sharding.spec.partitions, strict=False):
            if role is not None:
                yield name, role, axis_names(entry)


def _needed(name: str, names: AxisNames, batch: AxisNames) -> AxisNames:
    """A parameter that is split over the rows' mesh axes, as in FSDP, is gathered over those."""
    if is_parameter(name):
        return tuple(each for each in names if each not in batch)
    return names


def split_in_types(inputs: Inputs, roles: dict[str, Roles]) -> Split:
    """The finest split that any input's type shows."""
    split = Split({})
    # Rows first, since they decide which of a parameter's axes count.
    for name, role, names in sorted(_typed_axes(inputs, roles), key=lambda x: x[1] == CLASSES):
        split.axes[role] = max(split(role), _needed(name, names, split.batch), key=len)
    if len(set(split.names)) < len(split.names):
        specs = {public_name(name): jax.typeof(x).sharding.spec for name, x in inputs.items()}
        raise ValueError(
            f"one mesh axis splits different axes of the inputs (class axis last): {specs}; "
            "jax.reshard them so that their rows agree, and their classes"
        )
    return split


def with_head_in_place(
    split: Split, inputs: Inputs, roles: dict[str, Roles], mesh: AnyMesh
) -> Split:
    """`split_in_types` gathers a head that is split as the rows are, even if they are fewer."""
    typed = {name: names for name, role, names in _typed_axes(inputs, roles) if role == CLASSES}
    sizes = sizes_of(inputs, roles)
    if {*typed.get("head", ())}.isdisjoint(split.batch) or not are_counted(sizes.values()):
        return split
    return Split(split.axes | {CLASSES: typed["head"]}).gathering_less(sizes, mesh)


def check_types(split: Split, inputs: Inputs, roles: dict[str, Roles], given: bool) -> None:
    """An input may be split more coarsely than the call, which costs only a slice."""
    for name, role, names in _typed_axes(inputs, roles):
        needed = _needed(name, names, split.batch)
        if needed == split(role)[: len(needed)]:
            continue
        what = "classes" if role == CLASSES else f"row axis {role}"
        other, advice = ("the layout", "leave layout out, or ") if given else ("another input", "")
        raise ValueError(
            f"{public_name(name)} has its {what} split over mesh axes {names}, but {other} says "
            f"{split(role)}; {advice}jax.reshard it to {split.spec(roles[name])}"
        )
