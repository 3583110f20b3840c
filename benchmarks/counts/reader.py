"""Adds up a compiled program's kernels, with loops multiplied out. Figures are for one device."""

import re
from typing import NamedTuple

from benchmarks.counts.traffic import bytes_read, bytes_written
from examples.hlo import COLLECTIVES, Computation, Instruction, Module, parse

_FREE = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
    "add-dependency",
)
_FREE_CALLS = re.compile(r'custom_call_target="(AllocateBuffer|NopReturnToken)"')
_TRIP_COUNT = re.compile(r'"known_trip_count":\{(?:"n":"(\d+)")?')


class Counts(NamedTuple):
    moved: int = 0  # bytes read from and written to main memory
    kernels: int = 0  # launches, with copies and collectives
    sent: int = 0  # bytes of the collectives' buffers


class UnknownTripCountError(ValueError):
    """A loop's length depends on the data, so the program has no one count."""


def _trips(name: str, loop: Instruction) -> int:
    if found := _TRIP_COUNT.search(loop.attributes):
        return int(found[1] or 0)
    raise UnknownTripCountError(f"the loop {name} has no known trip count")


def _sent(module: Module, body: Computation, instruction: Instruction) -> int:
    """The unsplit buffer, so that a reduce-scatter counts as much as the all-gather it undoes."""
    if instruction.opcode == "fusion":
        fused = module.computations[instruction.called[0]]
        return sum(_sent(module, fused, each) for each in fused.instructions.values())
    if instruction.opcode == "reduce-scatter":
        return sum(body.instructions[name].bytes for name in instruction.operands)
    return instruction.bytes if instruction.opcode in COLLECTIVES else 0


def _is_a_mend(branch: Computation) -> bool:
    """Whether it has the scope that jaxloss gives a branch which ordinary input never takes."""
    return any("/rarely/" in each.attributes for each in branch.instructions.values())


def _of_instruction(module: Module, body: Computation, name: str) -> Counts:
    instruction = body.instructions[name]
    opcode = instruction.opcode
    if opcode in _FREE or opcode.endswith(("-update", "-done")):
        return Counts()
    if opcode == "custom-call" and _FREE_CALLS.search(instruction.attributes):
        return Counts()
    if opcode == "while":  # a GPU does not evaluate the condition of a loop of known length
        once = _of_computation(module, re.findall(r"body=([^,\s]+)", instruction.attributes)[0])
        return Counts(*(_trips(name, instruction) * count for count in once))
    if opcode in ("conditional", "call", "async"):  # a command buffer is a call
        usual = [each for each in instruction.called if not _is_a_mend(module.computations[each])]
        branches = [_of_computation(module, each) for each in usual or instruction.called]
        return Counts(*map(max, zip(*branches, strict=True)))
    moved = bytes_read(module, body, name) + bytes_written(module, body, name)
    return Counts(moved, 1, _sent(module, body, instruction))


def _of_computation(module: Module, name: str) -> Counts:
    body = module.computations[name]
    each = [_of_instruction(module, body, instruction) for instruction in body.instructions]
    return Counts(*map(sum, zip(*each, strict=True)))


def count(hlo: str) -> Counts:
    """Takes a compiled program's `as_text()`. A conditional counts as its dearest usual branch."""
    module = parse(hlo)
    return _of_computation(module, module.entry)
