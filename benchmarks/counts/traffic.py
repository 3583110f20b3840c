"""The bytes that one kernel reads from and writes to main memory.

Whatever it needs of an operand counts once, as if caches held all that it reads again.
"""

import re
from collections import defaultdict

from examples.hlo import Computation, Instruction, Module

_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = ("dynamic-update-slice", "scatter")
_VIEWS = ("bitcast", "reshape")
# One element of their result can need any number of an operand's.
_MIXING = (
    "reduce",
    "reduce-window",
    "dot",
    "convolution",
    "sort",
    "custom-call",
    "scan",
    *_UPDATES,
)
_HAS_WORKSPACE = re.compile(r'custom_call_target="__(cublas|cudnn|cub_)')
_WHOLE = {"whole": 1.0}

# The shares of an array that are needed, by the slice that asks. Two paths from one slice to an
# array ask for the same elements, and so must not add up.
Windows = dict[str, float]


def _share(windows: Windows) -> float:
    return min(sum(windows.values()), 1.0)


def _is_workspace(instruction: Instruction, index: int) -> bool:
    """NVIDIA's libraries return their scratch space last."""
    last = len(instruction.results) - 1
    return 0 < index == last and bool(_HAS_WORKSPACE.search(instruction.attributes))


def _updates(body: Computation, update: Instruction) -> int:
    """The bytes of the new values. A scatter lists its arrays, the indices, then those values."""
    names = update.operands
    values = names[len(names) // 2 + 1 :] if update.opcode == "scatter" else names[1:2]
    return sum(body.instructions[name].bytes for name in values)


def _viewed(body: Computation, name: str) -> str:
    while body.instructions[name].opcode in _VIEWS:
        name = body.instructions[name].operands[0]
    return name


def _outputs(body: Computation) -> list[str]:
    root = body.instructions[body.root]
    return [_viewed(body, n) for n in (root.operands if root.opcode == "tuple" else [body.root])]


def _in_place(body: Computation) -> set[str]:
    """A fusion's outputs that update an operand where it lies. XLA copies it first if it must."""
    return {
        name
        for name in _outputs(body)
        if (output := body.instructions[name]).opcode in _UPDATES
        and _viewed(body, output.operands[0]) in body.parameters
    }


def _needs(
    module: Module, body: Computation, name: str, asked: Windows, in_place: bool
) -> list[Windows]:
    """What an instruction needs of each operand, to make the `asked` part of its result."""
    instruction = body.instructions[name]
    opcode, count = instruction.opcode, len(instruction.operands)
    if opcode == "fusion":
        return _fusion_needs(module, module.computations[instruction.called[0]], asked)
    if opcode in _SLICES or in_place:
        touched = instruction.bytes * _share(asked)
        if in_place:  # only a scatter reads the old values
            touched = _updates(body, instruction) * (opcode == "scatter")
        whole = body.instructions[instruction.operands[0]].bytes
        return [{name: touched / max(whole, 1)}] + [_WHOLE] * (count - 1)
    return [_WHOLE if opcode in _MIXING or opcode == "broadcast" else asked] * count


def _fusion_needs(module: Module, body: Computation, asked: Windows) -> list[Windows]:
    needed: dict[str, Windows] = defaultdict(dict, {body.root: dict(asked)})
    in_place = _in_place(body)
    for name, instruction in reversed(body.instructions.items()):
        needs = _needs(module, body, name, needed[name], name in in_place)
        for operand, windows in zip(instruction.operands, needs, strict=True):
            needed[operand] |= windows
    return [needed[name] for name in body.parameters]


def bytes_read(module: Module, body: Computation, name: str) -> int:
    instruction = body.instructions[name]
    needs = _needs(module, body, name, _WHOLE, instruction.opcode in _UPDATES)
    needed: dict[str, Windows] = defaultdict(dict)
    for operand, windows in zip(instruction.operands, needs, strict=True):
        needed[operand] |= windows
    return sum(round(body.instructions[n].bytes * _share(each)) for n, each in needed.items())


def bytes_written(module: Module, body: Computation, name: str, in_place: bool = True) -> int:
    instruction = body.instructions[name]
    if instruction.opcode == "fusion":
        fused = module.computations[instruction.called[0]]
        updated = _in_place(fused)
        return sum(bytes_written(module, fused, n, n in updated) for n in _outputs(fused))
    if instruction.opcode in _UPDATES and in_place:
        return _updates(body, instruction)
    if instruction.opcode == "get-tuple-element":  # of a library call in a fusion
        index = int(re.findall(r"index=(\d+)", instruction.attributes)[0])
        if _is_workspace(body.instructions[instruction.operands[0]], index):
            return 0
    results = enumerate(instruction.results)
    return sum(result.bytes for i, result in results if not _is_workspace(instruction, i))
