"""Reads the collectives out of a compiled program."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
from hlo import COLLECTIVES, parse


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]  # of one device's results; XLA may combine several collectives
    bytes: int
    in_loop: bool

    @property
    def largest(self) -> int:
        return max(map(math.prod, self.shapes))


def collectives_in(compiled: jax.stages.Compiled) -> list[Collective]:
    module = parse(compiled.as_text())

    def within(name: str, in_loop: bool) -> Iterator[Collective]:
        for each in module.computations[name].instructions.values():
            if each.opcode in COLLECTIVES:
                shapes = [result.shape for result in each.results]
                yield Collective(each.opcode, shapes, each.bytes, in_loop)
            for called in each.called:
                yield from within(called, in_loop or each.opcode == "while")

    return list(within(module.entry, False))
