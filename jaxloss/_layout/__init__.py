"""Naming the mesh axes that split a call. Stored pickles look for `MeshLayout` in this module."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

AnyMesh = Mesh | AbstractMesh
AxisNames = tuple[str, ...]


@dataclass(frozen=True)
class MeshLayout:
    """Names the mesh axes that split the rows and the classes. Hashable, and can be pickled.

    >>> jaxloss.MeshLayout(batch=("replica", "data"), classes="model")
    MeshLayout(batch=('replica', 'data'), classes='model')

    Attributes:
        batch: The mesh axis or axes that split the first row axis, or a `PartitionSpec` with an
            entry for each row axis. Alone, it is data parallelism.
        classes: The mesh axis or axes that split the classes, the first most coarsely. Alone, it
            is model parallelism.
    """

    # Compared by meaning: JAX holds `P("a", "b")` equal to `("a", "b")`, which splits one axis.
    batch: str | Sequence[str] | PartitionSpec | None = field(default=None, compare=False)
    classes: str | Sequence[str] | None = field(default=None, compare=False)
    _rows: tuple[AxisNames, ...] = field(init=False, repr=False)
    _classes: AxisNames = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("batch", "classes"):
            if isinstance(names := getattr(self, name), list):
                object.__setattr__(self, name, tuple(names))
        entries = self.batch if isinstance(self.batch, PartitionSpec) else [self.batch]
        rows = [axis_names(entry, "batch") for entry in entries]
        while rows and not rows[-1]:
            rows.pop()
        object.__setattr__(self, "_rows", tuple(rows))
        object.__setattr__(self, "_classes", axis_names(self.classes, "classes"))
        used = [*sum(rows, ()), *self._classes]
        if len(set(used)) < len(used):
            raise ValueError(
                f"a mesh axis can split only one array axis, got batch={self.batch!r} and "
                f"classes={self.classes!r}"
            )

    def __getstate__(self) -> dict[str, Any]:
        # A stored format, so it holds nothing of JAX's: a list stands for a `PartitionSpec`.
        batch = list(self.batch) if isinstance(self.batch, PartitionSpec) else self.batch
        return {"batch": batch, "classes": self.classes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        batch = state["batch"]
        batch = PartitionSpec(*batch) if isinstance(batch, list) else batch
        MeshLayout.__init__(self, batch, state["classes"])


@dataclass(frozen=True)
class PlacedLayout(MeshLayout):
    """A layout that brings its mesh along, for arrays that are on none."""

    mesh: Mesh = field(kw_only=True, repr=False)

    def mesh_within(self, around: AnyMesh) -> Mesh:
        """The mesh, with the axis types of the one that the caller or the arrays are on.

        With neither it is Auto, since Explicit results are of little use outside `jax.set_mesh`.
        """
        if around.empty:
            return self.mesh.update(axis_types=(AxisType.Auto,) * len(self.mesh.axis_names))
        if around.shape_tuple != self.mesh.shape_tuple or around.manual_axes:
            raise ValueError(
                f"parallelize was given {self.mesh}, but the call or its arrays are on {around}; "
                "there, call the function itself with layout="
            )
        return self.mesh.update(axis_types=around.axis_types)


def axis_names(entry: Any, argument: str = "a PartitionSpec's entry") -> AxisNames:
    names = () if entry is None else (entry,) if isinstance(entry, str) else entry
    if type(names) is not tuple or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must name mesh axes with a string or several, got {entry!r}")
    return names


def checked_layout(layout: Any) -> MeshLayout:
    if not isinstance(layout, MeshLayout):
        raise TypeError(f"layout must be a MeshLayout(batch=..., classes=...), got {layout!r}")
    return layout


def is_mapped(name: str) -> bool:
    """Whether the caller's `shard_map`, `pmap` or `vmap` has split the arrays over this axis."""
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def total_classes(width: int, layout: MeshLayout | None) -> int:
    """How many classes a row has over all devices, when the caller's arrays hold `width`."""
    if layout is None:
        return width
    return width * math.prod(map(lax.axis_size, filter(is_mapped, checked_layout(layout)._classes)))
