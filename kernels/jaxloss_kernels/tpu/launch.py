"""From a row_pass and its operands to Pallas kernel calls."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jaxloss_kernels.pallas.backend import KernelBackend
from jaxloss_kernels.pallas.row_pass import PassResults, RowPass, replaced_operand, survey
from jaxloss_kernels.tiles import Math, Operands
from jaxloss_kernels.tpu import interpreted
from jaxloss_kernels.tpu.columns import pack, unpack
from jaxloss_kernels.tpu.kernel import BlockKernel
from jaxloss_kernels.tpu.plan import BlockPlan, BlockWork, plan_blocks, vmem_budget
from jaxloss_kernels.tpu.support import target_chip
from jaxloss_kernels.varying import vary, varying_axes

Packed = tuple[dict[str, Array], Array]
"""The wide operands in types that the kernel can load, and the packed per-row ones."""


class TpuBackend(KernelBackend):
    def launch(self, row_pass: RowPass, operands: Operands) -> PassResults:
        chip, inputs = target_chip(), _inputs(operands)
        rows, classes = operands.wide["logits"].shape
        summary_type, _ = survey(RowPass(fold=row_pass.fold), operands)
        if row_pass.write is None and not jax.tree.leaves(summary_type):
            return summary_type, None
        outputs: dict[str, Any] = {}
        if row_pass.fold is not None:
            width = max(len(jax.tree.leaves(summary_type)), 1)
            outputs["summary"] = jax.ShapeDtypeStruct((rows, width), jnp.int32)
        if row_pass.write is not None:
            outputs["result"] = jax.ShapeDtypeStruct(
                (rows, classes), _loadable(row_pass.write.dtype)
            )

        budget = vmem_budget(chip.vmem_capacity_bytes)
        plan = plan_blocks(_work(inputs, outputs), budget, whole_rows=row_pass.prepare is not None)
        if row_pass.prepare is not None and plan.grid[1] > 1:
            summary, _ = self.launch(RowPass(fold=row_pass.fold), operands)
            assert summary is not None
            prepared = operands._replace(row=row_pass.prepare(summary, operands.row, Math()))
            return summary, self.launch(RowPass(write=row_pass.write), prepared)[1]

        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        # A second simulated core is slow to start, so only rows to share get one.
        checks = self.interpret and interpreted.checks(min(chip.num_cores, plan.grid[0]))
        call = partial(
            _call, BlockKernel(row_pass, plan, types, summary_type), outputs, budget, checks
        )
        replaced = replaced_operand(row_pass, operands)
        if self.interpret:
            # In place is the harder test, but the interpreter cannot do it with ragged blocks.
            in_place = replaced is not None and not (
                rows % plan.block[0] or classes % plan.block[1]
            )
            outputs = interpreted.on_host(partial(call, in_place=in_place), inputs, outputs)
        else:
            outputs = call(inputs, self.in_place and replaced is not None)
        return (
            row_pass.fold and jax.tree.map(jnp.ravel, unpack(outputs["summary"], summary_type)),
            row_pass.write and outputs["result"].astype(row_pass.write.dtype),
        )


def _loadable(dtype: DTypeLike) -> DTypeLike:
    """Mosaic has no float16, so XLA converts it on the way in and out."""
    return jnp.float32 if dtype == jnp.float16 else dtype


def _inputs(operands: Operands) -> Packed:
    shape = operands.wide["logits"].shape

    def load_as(array: Array) -> Array:
        if array.dtype != jnp.bool_:
            return array.astype(_loadable(array.dtype))
        if array.shape == shape:
            return array.astype(jnp.int8)  # Pallas would widen it to int32
        # Mosaic broadcasts along one axis of a register at a time.
        rows = shape[0] if array.shape[1] == 1 else 1
        return jnp.broadcast_to(array, (rows, array.shape[1])).astype(jnp.int32)

    # Scalars become columns too: the scalar unit has no exponential or logarithm.
    columns = jax.tree.map(lambda leaf: leaf.reshape(-1, 1), operands[1:])
    inputs = jax.tree.map(load_as, operands.wide), pack(columns, shape[0])
    return vary(inputs, varying_axes(inputs))


def _work(inputs: Packed, outputs: dict[str, Any]) -> BlockWork:
    rows, classes = inputs[0]["logits"].shape
    wide = [array for array in inputs[0].values() if array.shape[1] == classes]
    wide += [outputs["result"]] if "result" in outputs else []
    narrow = len(jax.tree.leaves((inputs, outputs))) - len(wide)
    return BlockWork(rows, classes, tuple(array.dtype.itemsize for array in wide), narrow)


def _wide_spec(plan: BlockPlan, array: Any) -> pl.BlockSpec:
    """An axis of size 1 is broadcast, so every step takes the same block along it."""
    has_rows, has_classes = (size > 1 for size in array.shape)
    return pl.BlockSpec(
        (plan.block[0] if has_rows else 1, plan.block[1] if has_classes else 1),
        lambda down, across: (down if has_rows else 0, across if has_classes else 0),
    )


def _packed_spec(plan: BlockPlan, array: Any) -> pl.BlockSpec:
    return pl.BlockSpec((plan.block[0], array.shape[1]), lambda down, _: (down, 0))


def _call(
    kernel: BlockKernel,
    outputs: dict[str, Any],
    budget: int,
    interpret: pltpu.InterpretParams | bool,
    inputs: Packed,
    in_place: bool,
) -> dict[str, Array]:
    row_pass, plan, (wide, per_row) = kernel.row_pass, kernel.plan, inputs
    in_specs = jax.tree.map(partial(_wide_spec, plan), wide), _packed_spec(plan, per_row)
    specs = {"result": _wide_spec, "summary": _packed_spec}
    varying = jax.typeof(per_row).manual_axis_type
    # Pallas numbers the leaves, and a dictionary's are in the order of its keys.
    replaces = row_pass.write.replaces if in_place and row_pass.write else None
    aliases = {sorted(wide).index(replaces): 0} if replaces else {}
    parameters = pltpu.CompilerParams(
        # A row's summary passes from block to block, so one core must take them in order.
        dimension_semantics=("parallel", "arbitrary" if row_pass.fold else "parallel"),
        vmem_limit_bytes=budget,
    )
    # Mosaic has no 64-bit types, which Python numbers would otherwise take.
    with jax.enable_x64(False):
        return pl.pallas_call(
            kernel,
            out_shape={n: kind.update(manual_axis_type=varying) for n, kind in outputs.items()},
            grid=plan.grid,
            in_specs=[in_specs],
            out_specs={name: specs[name](plan, kind) for name, kind in outputs.items()},
            input_output_aliases=aliases,
            compiler_params=parameters,
            interpret=interpret,
            name="jaxloss_rows",
        )(inputs)
