"""`Threads` on a GPU."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jaxloss_kernels.gpu.plan import ThreadPlan
from jaxloss_kernels.gpu.registers import (
    Register,
    count_of,
    fill,
    integer,
    offset,
    per_thread,
    ptx,
    repack,
)
from jaxloss_kernels.gpu.threads import WARP, Reducer, Ref, Span
from jaxloss_kernels.tiles import lowest


def _access(size: int, first: int) -> tuple[str, str, list[ir.IntegerType]]:
    """For `size` bytes: the instruction's suffix, its operands from `first` on, their types."""
    if size < 4:
        return f"u{8 * size}", f"${first}", [integer(16)]
    words = size // 4
    operands = ", ".join(f"${first + word}" for word in range(words))
    suffix = "b32" if words == 1 else f"v{words}.b32"
    return suffix, f"{{{operands}}}", [integer(32)] * words


def _read(
    space: str, address: Register, active: Register, dtype: Any, count: int
) -> list[Register]:
    """`count` elements in one access, or zeros if not `active`."""
    suffix, operands, kinds = _access(count * dtype.itemsize, 0)
    # Setting every output tells the register allocator that their old values are dead.
    clear = "".join(f"mov.b{kind.width} ${i}, 0; " for i, kind in enumerate(kinds))
    code = f"{clear}@${len(kinds)} ld.{space}.{suffix} {operands}, [${len(kinds) + 1}];"
    words = ptx(code, [active, address], kinds)
    if dtype != jnp.bool_:
        return repack(words, utils.dtype_to_ir_type(dtype))[:count]
    is_set = functools.partial(arith.cmpi, arith.CmpIPredicate.ne, mgpu.c(0, integer(8)))
    return [is_set(byte) for byte in repack(words, integer(8))[:count]]


def _addresses(
    ref: Ref, base: Register, row: list[Register], starts: list[Register]
) -> list[Register]:
    size = ref.dtype.itemsize
    first = offset(base, row[0], ref.shape[1] * size)
    return [offset(first, start, size) for start in starts]


def _special(name: str) -> Array:
    read = functools.partial(ptx, f"mov.u32 $0, %{name};", [], pure=True)
    return per_thread(lambda: read([integer(32)]), [], [], jnp.int32)


def _combine(reduction: Reducer, first: Register, second: Register) -> Register:
    if isinstance(first.type, ir.IntegerType):
        return (arith.maxsi if reduction == "max" else arith.addi)(first, second)
    return (arith.maximumf if reduction == "max" else arith.addf)(first, second)


def _reduce_pairwise(reduction: Reducer, scalars: Sequence[Register]) -> Register:
    if len(scalars) == 1:
        return scalars[0]
    half = len(scalars) // 2
    halves = (_reduce_pairwise(reduction, part) for part in (scalars[:half], scalars[half:]))
    return _combine(reduction, *halves)


def _runs(scalars: list[Register], length: int) -> list[list[Register]]:
    return [scalars[start : start + length] for start in range(0, len(scalars), length)]


@dataclass(frozen=True)
class HardwareThreads:
    """See `Threads` for what each method does."""

    plan: ThreadPlan

    def shelf_type(self, dtype: DTypeLike) -> Any:
        plan = self.plan
        # Shared memory cannot be declared boolean.
        stored = jnp.int8 if dtype == jnp.bool_ else dtype
        return plgpu.SMEM((plan.steps * plan.runs * plan.block, plan.length), stored)

    def board_type(self, scalars: int) -> Any:
        return plgpu.SMEM((scalars, self.plan.team // WARP), jnp.int32)

    def position(self) -> tuple[Array, Array]:
        block, blocks = _special("ctaid.x"), np.int32(self.plan.blocks)
        return lax.div(block, blocks), lax.rem(block, blocks) * self.plan.block + _special("tid.x")

    def load(self, ref: Ref, span: Span, aligned: bool = True) -> Array:
        return self._load("global", ref, ref.dtype, span, span.length if aligned else 1)

    def _load(self, space: str, ref: Ref, dtype: Any, span: Span, at_once: int) -> Array:
        def emit(base: Register, row: Any, starts: Any, active: Any) -> list[Register]:
            scalars = []
            for address, flag in zip(_addresses(ref, base, row, starts), active, strict=True):
                for place in range(0, span.length, at_once):
                    part = offset(address, mgpu.c(place, address.type), dtype.itemsize)
                    scalars += _read(space, part, flag, dtype, at_once)
            return scalars

        return per_thread(emit, [ref], span[:3], dtype, span.size)

    def store(self, ref: Ref, span: Span, tile: Array) -> None:
        def emit(base: Register, row: Any, starts: Any, active: Any, scalars: Any) -> None:
            suffix, operands, kinds = _access(span.length * ref.dtype.itemsize, 2)
            addresses = _addresses(ref, base, row, starts)
            for flag, address, run in zip(
                active, addresses, _runs(scalars, span.length), strict=True
            ):
                code = f"@$0 st.global.{suffix} [$1], {operands};"
                ptx(code, [flag, address, *repack(run, kinds[0])])

        per_thread(emit, [ref], [*span[:3], fill(tile, span.size)], writes=True)

    def _slots(self, step: Array) -> Span:
        """Neighbouring threads have neighbouring slots, which avoids bank conflicts."""
        plan = self.plan
        starts = [run * plan.block * plan.length for run in range(plan.runs)]
        first = step * (plan.runs * plan.block) + _special("tid.x")
        return Span(first, starts, [True] * plan.runs, plan.length)

    def prefetch(self, ref: Ref, span: Span, shelf: Ref, step: Array) -> None:
        size = span.length * ref.dtype.itemsize
        # Only 16-byte copies can bypass the first-level cache.
        code = f"@$0 cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size};"

        def emit(base: Register, shelf_base: Register, *values: Any) -> None:
            row, starts, active, slot, slot_starts = values
            sources = _addresses(ref, base, row, starts)
            targets = _addresses(shelf, shelf_base, slot, slot_starts)
            for operands in zip(active, targets, sources, strict=True):
                ptx(code, operands)

        per_thread(emit, [ref, shelf], [*span[:3], *self._slots(step)[:2]], writes=True)

    def await_prefetches(self) -> None:
        per_thread(lambda: ptx("cp.async.wait_all;", []), [], [])

    def recall(self, ref: Ref, shelf: Ref, step: Array) -> Array:
        return self._load("shared", shelf, ref.dtype, self._slots(step), self.plan.length)

    def spread(self, span: Span, scalars: Sequence[Array]) -> Array:
        def emit(registers: list[Register]) -> list[Register]:
            return [register for register in registers for _ in range(span.length)]

        return per_thread(emit, [], [scalars], scalars[0].dtype, span.size)

    def places(self, span: Span) -> Array:
        def emit() -> list[Register]:
            return [mgpu.c(place, integer(32)) for place in range(span.length)] * len(span.starts)

        return per_thread(emit, [], [], jnp.int32, span.size)

    def reduce(self, reduction: Reducer, span: Span, tile: Array) -> Array:
        def emit(active: list[Register], scalars: list[Register]) -> list[Register]:
            identity = mgpu.c(lowest(tile.dtype) if reduction == "max" else 0, scalars[0].type)
            totals = [
                arith.select(flag, _reduce_pairwise(reduction, run), identity)
                for flag, run in zip(active, _runs(scalars, span.length), strict=True)
            ]
            return [_reduce_pairwise(reduction, totals)]

        whole = fill(tile, span.size)
        return per_thread(emit, [], [span.active, whole], tile.dtype)

    def shuffle(self, scalar: Array, distance: int) -> Array:
        code = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"

        def emit(x: list[Register]) -> list[Register]:
            return ptx(code, x, [x[0].type], convergent=True)

        return per_thread(emit, [], [scalar], scalar.dtype)

    def exchange(self, scalars: list[Array], board: Ref) -> list[list[Array]]:
        plan, warps = self.plan, self.plan.warps_per_row
        thread = self.position()[1]
        warp, lane = thread >> 5, thread & (WARP - 1)
        if plan.blocks == 1:
            post = "@$0 st.shared.b32 [$1], $2;"
            barrier = "bar.sync 0;"
        else:
            # Lane `i` of each warp posts to the board of the cluster's block `i`. That block must
            # have started, which the cluster barrier that opens a Mosaic kernel ensures.
            post = (
                "{ .reg .b32 there; @$0 mapa.shared::cluster.u32 there, $1, $3;"
                " @$0 st.shared::cluster.b32 [there], $2; }"
            )
            barrier = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"

        def emit(base: Register, warp: Any, lane: Any, posts: Any, values: Any) -> None:
            for index, value in enumerate(values):
                (address,) = _addresses(board, base, [mgpu.c(index, base.type)], warp)
                ptx(post, [*posts, address, value, *lane])
            ptx(barrier, [], convergent=True)

        per_thread(emit, [board], [warp, lane, lane < plan.blocks, scalars], writes=True)
        source = (warp & -warps) + (lane & (warps - 1))
        return [
            [
                self._load("shared", board, x.dtype, Span(i, [source + first], [True], 1), 1)
                for i, x in enumerate(scalars)
            ]
            for first in range(0, warps, WARP)
        ]

    def exp(self, x: Array) -> Array:
        def emit(powers: list[Register]) -> list[Register]:
            code = "ex2.approx.ftz.f32 $0, $1;"
            return [ptx(code, [power], [power.type], pure=True)[0] for power in powers]

        return per_thread(emit, [], [x * np.float32(np.log2(np.e))], jnp.float32, count_of(x))
