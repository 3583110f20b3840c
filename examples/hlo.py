"""Parses a compiled program's optimised HLO. The benchmarks count with it too."""

import math
import re
from typing import NamedTuple

COLLECTIVES = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
    "collective-broadcast",
)
_NAME = r"%[\w.-]+"
_COMPUTATION = re.compile(rf"^(ENTRY )?({_NAME}) \(.*?\{{\n(.*?)^\}}", re.M | re.S)
_INSTRUCTION = re.compile(rf"^ *(ROOT )?({_NAME}) = (.*?) ([\w-]+)\(([^)\n]*)\)(.*)", re.M)
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
_CALLED = re.compile(rf"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{{.*?\}}|{_NAME})")


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    bytes: int


class Instruction(NamedTuple):
    opcode: str
    results: list[Buffer]  # a tuple's are flattened
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(result.bytes for result in self.results)

    @property
    def called(self) -> list[str]:
        """The names of the computations that it runs."""
        return re.findall(_NAME, " ".join(_CALLED.findall(self.attributes)))


class Computation(NamedTuple):
    instructions: dict[str, Instruction]  # each after its operands
    parameters: list[str]
    root: str


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def _buffers(result_type: str) -> list[Buffer]:
    buffers = []
    for _, bits, sizes in _ARRAY.findall(result_type):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        buffers.append(Buffer(shape, math.prod(shape) * int(bits or 8) // 8))
    return buffers


def _join_halves(instructions: dict[str, Instruction]) -> None:
    """Makes each asynchronous `x-start` an `x`. Its own type lists operands and scratch too."""
    for done in [each for each in instructions.values() if each.opcode.endswith("-done")]:
        name = done.operands[0]
        while instructions[name].opcode.endswith("-update"):
            name = instructions[name].operands[0]
        start = instructions[name]
        if start.opcode.endswith("-start"):
            opcode = start.opcode.removesuffix("-start")
            instructions[name] = start._replace(opcode=opcode, results=done.results)


def _computation(text: str) -> Computation:
    instructions, parameters, root = {}, {}, ""
    for is_root, name, result_type, opcode, operands, attributes in _INSTRUCTION.findall(text):
        names = re.findall(_NAME, operands)
        instructions[name] = Instruction(opcode, _buffers(result_type), names, attributes)
        if opcode == "parameter":
            parameters[int(operands)] = name
        if is_root:
            root = name
    _join_halves(instructions)
    return Computation(instructions, [parameters[i] for i in sorted(parameters)], root)


def parse(text: str) -> Module:
    """Takes what `as_text()` of a compiled program returns."""
    found = _COMPUTATION.findall(text)
    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return Module({name: _computation(body) for _, name, body in found}, entry)
