"""Access from a Pallas kernel to one thread's registers, and to inline PTX on them.

Under Mosaic's lane semantics an array of `128 * n` elements is `n` values in each thread, and an
array of rank 0 is one value in each thread.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxloss_kernels.gpu.threads import WARPGROUP, Ref

Register = Any
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f"}


def integer(bits: int) -> ir.IntegerType:
    return ir.IntegerType.get_signless(bits)


def ptx(
    code: str,
    inputs: Sequence[Register],
    outputs: Sequence[ir.Type] = (),
    pure: bool = False,
    convergent: bool = False,
) -> list[Register]:
    """Emit `code`, in which `$0`, `$1`... are the outputs and then the inputs.

    Code in which threads meet must be `convergent`. Side effects alone do not stop LLVM from
    copying it into branches that the threads take apart.
    """
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in outputs]
    constraints += [_CONSTRAINTS[str(value.type)] for value in inputs]
    result_type: ir.Type
    if len(outputs) > 1:
        result_type = llvm.StructType.get_literal(list(outputs))
    else:
        result_type = outputs[0] if outputs else ir.Type.parse("!llvm.void")
    result = llvm.inline_asm(
        result_type,
        list(inputs),
        code,
        ",".join(constraints),
        has_side_effects=not pure,
        convergent=convergent,
    )
    if len(outputs) > 1:
        return [llvm.extractvalue(kind, result, [i]) for i, kind in enumerate(outputs)]
    return [result] if outputs else []


def _join(scalars: Sequence[Register]) -> Register:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def _split(joined: Register) -> list[Register]:
    if not isinstance(joined.type, ir.VectorType):
        return [joined]
    return [vector.extract(joined, [], [i]) for i in range(joined.type.shape[0])]


def repack(scalars: Sequence[Register], kind: ir.Type) -> list[Register]:
    """The same bits as scalars of another type."""
    count = len(scalars) * utils.bitwidth(scalars[0].type) // utils.bitwidth(kind)
    return _split(vector.bitcast(ir.VectorType.get((count,), kind), _join(scalars)))


def _shape(count: int) -> tuple[int, ...]:
    return () if count == 1 else (WARPGROUP * count,)


def _layout(shape: tuple[int, ...]) -> Any:
    if not shape:
        return plgpu.Layout.WG_SPLAT(())
    return plgpu.Layout.WG_STRIDED(shape, vec_size=shape[0] // WARPGROUP)


def count_of(value: jax.Array) -> int:
    """How many elements of `value` each thread holds."""
    return max(1, value.size // WARPGROUP)


def fill(value: Any, count: int) -> jax.Array:
    """A scalar or a tile, as a tile of `count` elements."""
    return jnp.broadcast_to(value, _shape(count))


def _address(ref: Register) -> Register:
    return llvm.ptrtoint(integer(32 if utils.is_smem_ref(ref) else 64), utils.memref_ptr(ref))


def _ref_type(written: bool) -> Any:
    # JAX 0.11.2, which GPU images often bring, takes every ref to be written, also an input.
    return plgpu.RefType(write=written) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def per_thread(
    emit: Callable[..., Sequence[Register] | None],
    refs: Sequence[Ref],
    values: Sequence[Any],
    dtype: Any = None,
    count: int = 1,
    writes: bool = False,
) -> Any:
    """Call `emit` at lowering with each ref's address and a list of each value's registers.

    A value may be a list of scalars. What `emit` returns becomes `count` elements of `dtype`.
    With `writes`, it writes to the last ref.
    """
    groups = [value if isinstance(value, list | tuple) else [value] for value in values]
    arrays = [_laid_out(value) for group in groups for value in group]
    shape = _shape(count)
    result = None if dtype is None else plgpu.ShapeDtypeStruct(shape, dtype, _layout(shape))
    arg_types = [_ref_type(writes and ref is refs[-1]) for ref in refs]
    arg_types += [_layout(array.shape) for array in arrays]

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=result)
    def inlined(_: Any, *args: Any) -> Any:
        registers = (_split(array.registers.flat[0]) for array in args[len(refs) :])
        grouped = [list(itertools.chain(*itertools.islice(registers, len(g)))) for g in groups]
        scalars = emit(*map(_address, args[: len(refs)]), *grouped)
        if dtype is None or scalars is None:
            return None
        held = np.empty((1,) * len(shape), object)
        held.flat[0] = _join(scalars) if shape else scalars[0]
        return mgpu.FragmentedArray(
            _registers=held, _layout=_layout(shape).to_mgpu(), _is_signed=utils.is_signed(dtype)
        )

    return inlined(*refs, *arrays)


def _laid_out(value: Any) -> jax.Array:
    array = jnp.asarray(value, jnp.int32 if type(value) is int else None)
    return plgpu.layout_cast(array, _layout(array.shape)) if array.shape else array


def offset(address: Register, index: Register, stride: int) -> Register:
    """`address + index * stride`, in the address's own width."""
    if index.type != address.type:
        index = arith.extsi(address.type, index)
    return arith.addi(address, arith.muli(index, utils.c(stride, address.type)))
