"""Lowering for a TPU that is not there, and reading the Mosaic kernels back out of the result."""

import base64
import json
import math
import re
from typing import NamedTuple

import jax
from jax._src.lib import tpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

MIB = 2**20


class Chip(NamedTuple):
    kind: str
    cores: int
    vmem: int  # of one core

    def mesh(self, **axes):
        device = jax.sharding.AbstractDevice(
            device_kind=self.kind, num_cores=self.cores, platform="tpu"
        )
        return jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes), abstract_device=device)

    def targeted(self, **axes):
        return jax.sharding.use_abstract_mesh(self.mesh(**axes))


CHIPS = {
    "v5e": Chip("TPU v5 lite", 1, 128 * MIB),
    "v5p": Chip("TPU v5", 2, 64 * MIB),
    "v6e": Chip("TPU v6 lite", 1, 128 * MIB),
}


class Kernel(NamedTuple):
    blocks: list[tuple[int, int]]  # the shapes of its references to VMEM
    block_bytes: int  # one copy of each
    value_bytes: int  # the most that its vectors take at once, were none of them in a register
    limit: int  # the VMEM that it asks the compiler for
    in_place: bool

    @property
    def vmem(self):
        return 2 * self.block_bytes + self.value_bytes


def _padded_bytes(kind):
    """A register holds 8 by 128 words, and narrow types are packed along the rows."""
    bits = int(re.search(r"\d+", str(kind.element_type))[0])
    per_word = 32 // bits if bits > 1 else 1
    rows, columns = (*kind.shape, 1)[:2]
    return math.ceil(rows / (8 * per_word)) * math.ceil(columns / 128) * 4096


def nested_operations(operation):
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner
                yield from nested_operations(inner)


def _value_bytes(function):
    live, total, most = set(), 0, 0
    for operation in reversed(list(nested_operations(function))):
        read = {value for value in operation.operands if isinstance(value.type, ir.VectorType)}
        total += sum(_padded_bytes(value.type) for value in read - live)
        most = max(most, total)
        live |= read
        made = live.intersection(operation.results)
        total -= sum(_padded_bytes(value.type) for value in made)
        live -= made
    return most


def _kernel(call):
    config = json.loads(call.attributes["backend_config"].value)
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]))
        main = module.body.operations[0]
        arguments = main.regions[0].blocks[0].arguments
        blocks = [each.type for each in arguments if "vmem" in str(each.type)]
        (scoped,) = config["scoped_memory_configs"]
        return Kernel(
            [tuple(block.shape) for block in blocks],
            sum(map(_padded_bytes, blocks)),
            _value_bytes(main),
            int(scoped["size"]),
            len(call.attributes["output_operand_aliases"]) > 0
            if "output_operand_aliases" in call.attributes
            else False,
        )


def lowered_kernels(function, *arguments, **jit_options):
    """The kernels of `function`, lowered for whichever chip is targeted."""
    lowered = jax.jit(function, **jit_options).trace(*arguments).lower(lowering_platforms=("tpu",))
    return [
        _kernel(operation)
        for operation in nested_operations(lowered.compiler_ir().operation)
        if "call_target_name" in operation.attributes
        and operation.attributes["call_target_name"].value == "tpu_custom_call"
    ]


def assert_fits(kernels, chip):
    assert kernels, "no kernel was lowered"
    for kernel in kernels:
        assert kernel.vmem <= kernel.limit < chip.vmem, f"too much VMEM: {kernel}"
