"""Which mesh axes split which axes of a call's canonical inputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from jax import Array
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
        Per.ROW: (*range(rows),),
        Per.CLASS: (CLASSES,),
        Per.LOGIT: (*range(rows), CLASSES),
        Per.STATE: (*range(rows), None),
        Per.HEAD: (CLASSES, None) if transposed else (None, CLASSES),
    }[per]


def roles_of(inputs: Inputs, transposed: frozenset[str]) -> dict[str, Roles]:
    def roles(name: str, x: Array) -> Roles:
        per = described(name).per
        full = roles_per(per, x.ndim - (per is not Per.ROW), name in transposed)
        if per is not Per.LOGIT or x.dtype != bool:
            return full
        # A mask is broadcast along its axes of size 1.
        return tuple(None if size == 1 else role for role, size in zip(full, x.shape, strict=True))

    return {name: roles(name, x) for name, x in inputs.items()}


def sizes_of(inputs: Inputs, roles: dict[str, Roles]) -> dict[int, int]:
    """The length of each row axis, and of the class axis if there is one."""
    pairs = (pair for name, x in inputs.items() for pair in zip(roles[name], x.shape, strict=True))
    return {role: size for role, size in pairs if role is not None}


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
