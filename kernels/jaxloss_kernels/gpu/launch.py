"""From a row_pass and its operands to one Pallas kernel call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss_kernels.gpu.hardware import HardwareThreads
from jaxloss_kernels.gpu.interpreted import InterpretedThreads, empty_ledger, raise_faults
from jaxloss_kernels.gpu.kernel import Memory, RowKernel
from jaxloss_kernels.gpu.plan import ThreadPlan, ThreadWork, ceil_div, plan_threads
from jaxloss_kernels.gpu.support import compute_capability
from jaxloss_kernels.gpu.threads import WARPGROUP, Ref
from jaxloss_kernels.gpu.unvarying import unvarying
from jaxloss_kernels.pallas.row_pass import (
    PassResults,
    RowPass,
    full_sized,
    replaced_operand,
    survey,
)
from jaxloss_kernels.tiles import Operands


def _plan(row_pass: RowPass, operands: Operands, operations: int) -> ThreadPlan:
    rows, classes = operands.wide["logits"].shape
    work = ThreadWork(
        rows,
        classes,
        read_sizes=tuple(array.dtype.itemsize for array in full_sized(operands).values()),
        write_size=0 if row_pass.write is None else jnp.dtype(row_pass.write.dtype).itemsize,
        folds=row_pass.fold is not None,
        operations=operations,
        has_clusters=compute_capability() >= (9, 0),
    )
    return plan_threads(work)


def _mesh(row_pass: RowPass, plan: ThreadPlan, rows: int, interpret: bool) -> dict[str, Any]:
    teams = ceil_div(rows, plan.rows_per_team)
    if interpret:
        # With several devices, the interpreter resets each one's clocks while the others still
        # run, and reports races that are none.
        alone = not jax.sharding.get_abstract_mesh().manual_axes
        checks = plgpu.InterpretGPUParams(detect_races=alone)
        return {"grid": (teams,), "grid_names": ("team",), "interpret": checks}
    # Blocks that only write have nothing to tell each other.
    cluster = plan.blocks if row_pass.fold else 1
    return {
        "grid": (teams * plan.blocks // cluster,),
        "grid_names": ("team",),
        **({"cluster": (cluster,), "cluster_names": ("block",)} if cluster > 1 else {}),
        "num_threads": plan.block // WARPGROUP,
        "thread_name": "warpgroup",
        "compiler_params": plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    }


def launch(row_pass: RowPass, operands: Operands, interpret: bool, in_place: bool) -> PassResults:
    """The row summaries if the pass folds, and the result if it writes."""
    operands = unvarying(operands)
    # The interpreter always works in place, since that is where threads could race.
    in_place = (in_place or interpret) and replaced_operand(row_pass, operands) is not None
    summary_type, operations = survey(row_pass, operands)
    plan, shape = _plan(row_pass, operands, operations), operands.wide["logits"].shape
    threads = InterpretedThreads(plan) if interpret else HardwareThreads(plan)
    result_type = row_pass.write and jax.ShapeDtypeStruct(shape, row_pass.write.dtype)
    out_types, out_structure = jax.tree.flatten((summary_type, None if in_place else result_type))
    shelved = full_sized(operands) if plan.shelved else {}
    scratch_types = {name: threads.shelf_type(array.dtype) for name, array in shelved.items()}
    if row_pass.fold and plan.warps_per_row > 1:
        scratch_types["board"] = threads.board_type(len(jax.tree.leaves(summary_type)))

    columns = jax.tree.map(lambda x: x.reshape(-1, 1), (operands.row, operands.label))
    wide, overwritten = dict(operands.wide), {}
    if in_place and row_pass.write and row_pass.write.replaces:
        overwritten[row_pass.write.replaces] = wide.pop(row_pass.write.replaces)
    inputs, in_structure = jax.tree.flatten((wide, *columns))

    def with_mutable(overwritten: dict[str, Ref], ledger: Ref | None) -> list[Array]:
        def row_kernel(*refs: Ref, board: Ref | None = None, **shelves: Ref) -> None:
            wide, row, label = jax.tree.unflatten(in_structure, refs[: len(inputs)])
            summary, result = jax.tree.unflatten(out_structure, refs[len(inputs) :])
            result = next(iter(overwritten.values()), result)
            memory = Memory(
                Operands(wide | overwritten, row, label), summary, result, shelves, board
            )
            running = InterpretedThreads(plan, result, ledger) if interpret else threads
            RowKernel(row_pass, plan, running, memory).run()

        scratch = {name: kind for name, kind in scratch_types.items() if kind is not None}
        mesh = _mesh(row_pass, plan, shape[0], interpret)
        return plgpu.kernel(row_kernel, out_type=out_types, scratch_types=scratch, **mesh)(*inputs)

    ledger = empty_ledger(plan, *shape) if interpret else None
    (overwritten, ledger), outputs = _mutating(with_mutable, (overwritten, ledger), out_types)
    if interpret:
        jax.debug.callback(raise_faults, ledger)
    summary, result = jax.tree.unflatten(out_structure, outputs)
    return jax.tree.map(jnp.ravel, summary), next(iter(overwritten.values()), result)


def _mutating(function: Callable[..., list[Array]], arrays: Any, out_types: list[Any]) -> Any:
    """Calls `function` on references to `arrays`, and returns their last values and its outputs.

    `jax.new_ref` would be shorter, but cannot stand inside a custom derivative rule.
    """

    def body(refs: Any) -> None:
        for ref, output in zip(refs[1], function(*refs[0]), strict=True):
            ref[...] = output

    return pl.run_state(body)((arrays, [jnp.zeros_like(kind) for kind in out_types]))
