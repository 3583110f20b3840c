"""How a program splits the fused head, where the arrays' types do not say.

On Auto axes only the compiler knows for certain. But it starts from the shardings of the program's
arguments and constraints, and among those a head and its labels can be told by their shapes. A
wrong guess moves more bytes, and changes no result.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jaxloss._layout import AxisNames
from jaxloss._layout.split import CLASSES, Split, are_counted
from jaxloss_kernels.source import Names


class Placed(NamedTuple):
    """An array whose sharding the program states."""

    shape: tuple[int, ...]
    integer: bool
    mesh: tuple[tuple[str, int], ...]
    axes: tuple[AxisNames, ...]  # for each axis of the array, those of the mesh that split it


def _placed(kind: Any, sharding: Any) -> Iterator[Placed]:
    if not isinstance(sharding.mesh_or_ref, ir.FlatSymbolRefAttr):
        mesh = map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)
        sizes = {axis.name: axis.size for axis in mesh}
        named = (sdy.DimensionShardingAttr(each).axes for each in sharding.dimension_shardings)
        names = ([sdy.AxisRefAttr(axis).name for axis in each] for each in named)
        axes = tuple(tuple(name for name in each if sizes[name] > 1) for each in names)
        integer = isinstance(kind.element_type, ir.IntegerType)
        yield Placed(tuple(kind.shape), integer, tuple(sizes.items()), axes)


def _placements(module: ir.Module) -> list[Placed]:
    """The constraints so far, the latest first, and then the arguments and the results."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    found: list[Placed] = []

    def visit(operation: Any) -> Any:
        if operation.name == "sdy.sharding_constraint":
            sharding = sdy.TensorShardingAttr(operation.attributes["sharding"])
            found.extend(_placed(operation.result.type, sharding))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    found.reverse()
    for kinds, key in (main.type.inputs, "arg_attrs"), (main.type.results, "res_attrs"):
        if key not in main.attributes:
            continue
        for kind, marks in zip(kinds, main.attributes[key], strict=True):
            if "sdy.sharding" in marks:
                found += _placed(kind, sdy.TensorShardingAttr(marks["sdy.sharding"]))
    return found


class TracedHead(NamedTuple):
    """What is known of a call while it is traced."""

    around: AbstractMesh  # empty if only the `in_shardings` of a `jit` name the mesh
    hidden: tuple[int, ...]
    head: tuple[int, ...]
    transposed: Names
    operand_type: DTypeLike | None


class Observed(NamedTuple):
    mesh: AbstractMesh
    split: Split | None  # None if the program splits nothing at all
    divides: bool  # whether the split cuts the call into several equal parts
    splits_head: bool  # along either of its axes


def observe(module: ir.Module, call: TracedHead) -> Observed | None:
    """None if the program does not tell."""
    (around, hidden, head, transposed, _), placed = call, _placements(module)
    if not jax.config.jax_use_shardy_partitioner or not are_counted(hidden):
        return None
    meshes = [each.mesh for each in placed if any(each.axes)]
    if not meshes:
        return Observed(around, None, False, False)
    if around.empty:
        names, lengths = zip(*meshes[0], strict=True)
        around = AbstractMesh(lengths, names, (AxisType.Auto,) * len(names))
    placed = [each for each in placed if each.mesh == around.shape_tuple]
    rows, axis = hidden[:-1], int("head" not in transposed)

    def ways(axes: Sequence[AxisNames]) -> int:
        return math.prod(around.shape[name] for names in axes for name in names)

    heads = [each.axes for each in placed if each.shape == head]
    heads += [each.axes[::-1] for each in placed if each.shape == head[::-1]]
    placed = [each for each in placed if any(each.axes)]
    classes = [axes[axis] for axes in heads]
    # A bias, or a factor of the head.
    classes += [
        each.axes[each.shape.index(head[axis])] for each in placed if head[axis] in each.shape
    ]
    of_rows = [
        each.axes[: len(rows)]
        for each in placed
        if each.shape == hidden or (each.integer and each.shape == rows)
    ]
    sizes = dict(enumerate(rows)) | {CLASSES: head[axis]}
    axes = dict(enumerate(max(of_rows, key=ways))) if of_rows else _any_split(placed, around, rows)
    split = Split(axes | {CLASSES: next(iter(classes), ())})
    split = split.only(lambda name: name in around.auto_axes).gathering_less(sizes, around)
    even = all(size % split.ways(role, around) == 0 for role, size in sizes.items())
    splits_head = bool(split(CLASSES)) or any(next(iter(heads), ()))
    return Observed(around, split, even and bool(split.names), splits_head)


def _any_split(
    placed: Sequence[Placed], mesh: AbstractMesh, rows: tuple[int, ...]
) -> dict[int, AxisNames]:
    """For rows that are made in the program, as microbatches are: over every axis in use."""
    used = {name for each in placed for names in each.axes for name in names}
    split = Split({})
    for name in filter(used.__contains__, mesh.auto_axes):
        for role, size in enumerate(rows):
            if size % (split.ways(role, mesh) * mesh.shape[name]) == 0:
                split.axes[role] = (*split(role), name)
                break
    return split.axes
