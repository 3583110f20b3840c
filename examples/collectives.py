"""Reads the collectives out of a compiled program."""

import math
import re
from typing import NamedTuple

import jax

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
# The start of an asynchronous collective lists its operands too, so its end is read instead.
_COLLECTIVE = re.compile(rf"= (.*?) ({_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|[%\w.-]+)")


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]  # of one device's results; XLA may combine several collectives
    bytes: int
    in_loop: bool

    @property
    def largest(self) -> int:
        return max(map(math.prod, self.shapes))


def _computations(text: str) -> dict[str, list[str]]:
    """The instructions of each computation, by its name."""
    blocks = re.finditer(r"^(?:ENTRY )?(%?[\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
    return {block[1]: block[2].splitlines() for block in blocks}


def _looped(computations: dict[str, list[str]]) -> set[str]:
    """The names of the computations that a loop runs, however indirectly."""
    lines = [line for body in computations.values() for line in body if " while(" in line]
    found = set()
    while lines:
        called = re.findall(r"[%\w.-]+", " ".join(_CALLED.findall(lines.pop())))
        for name in set(called) - found:
            found.add(name)
            lines += computations[name]
    return found


def collectives_in(compiled: jax.stages.Compiled) -> list[Collective]:
    computations = _computations(compiled.as_text())
    looped, found = _looped(computations), []
    for name, lines in computations.items():
        for match in filter(None, map(_COLLECTIVE.search, lines)):
            arrays = _ARRAY.findall(match[1])
            shapes = [tuple(int(n) for n in sizes.split(",") if n) for _, _, sizes in arrays]
            widths = [int(bits or 8) // 8 for _, bits, _ in arrays]
            size = sum(math.prod(shape) * n for shape, n in zip(shapes, widths, strict=True))
            found.append(Collective(match[2], shapes, size, name in looped))
    return found
