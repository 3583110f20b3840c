"""Splitting a call over a mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxloss._arguments import Inputs
from jaxloss._shards import Shards


@dataclass(frozen=True)
class MeshLayout:
    """Names the mesh axes that split the rows and the classes."""

    batch: Any = None
    classes: Any = None


def total_classes(width: int, layout: MeshLayout | None) -> int:
    """How many classes a row has over all devices, when the caller's arrays hold `width`."""
    return width


def distribute(
    local: Callable[[Shards, Inputs], Any],
    inputs: Inputs,
    layout: MeshLayout | None,
    transposed: frozenset[str] = frozenset(),
) -> Any:
    """Runs `local` on each device's share of canonical `inputs`."""
    if layout is not None:
        raise NotImplementedError("layout")
    return local(Shards(), inputs)
