"""Deciding, once the whole program is known, whether a kernel should overwrite its operand.

A kernel that overwrites an array which the caller keeps makes XLA copy that array first, and one
that spares a donated array makes XLA copy the result into it. Either doubles the memory traffic.
Tracing cannot tell the two apart, so the choice waits for lowering. It never changes a value.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")

_deferred_p = Primitive("jaxloss_kernel")
_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda *_, results, **__: results)
_deferred_p.def_impl(lambda *leaves, call, **_: jax.jit(call, static_argnums=0)(False, *leaves))


def knowing_donation(call: Callable[[Any, bool], Any], operands: Any, replaced: Array) -> Any:
    """`call(operands, in_place)`, in place if the program is donated an array like `replaced`."""
    leaves, structure = jax.tree.flatten(operands)
    results, result_structure = jax.tree.flatten(jax.eval_shape(lambda: call(operands, False)))

    def flat_call(in_place: bool, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(call(jax.tree.unflatten(structure, leaves), in_place))

    outputs = _deferred_p.bind(
        *leaves,
        call=flat_call,
        results=tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results),
        size=replaced.size,
        dtype=replaced.dtype,
    )
    return jax.tree.unflatten(result_structure, outputs)


def _is_donated(module: ir.Module, size: int, dtype: Any) -> bool:
    """Whether a donated argument could be this array, reshaped or split among devices."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    if "arg_attrs" not in main.attributes:
        return False
    return any(
        any(mark in attributes for mark in _DONATION_MARKS)
        and kind.element_type == mlir.dtype_to_ir_type(dtype)
        and math.prod(kind.shape) % size == 0
        for kind, attributes in zip(main.type.inputs, main.arg_attrs, strict=True)
    )


def _lower(context: Any, *leaves: Any, call: Any, size: int, dtype: Any, **_: Any) -> Any:
    in_place = _is_donated(context.module_context.module, size, dtype)
    return mlir.lower_fun(lambda *leaves: call(in_place, *leaves))(context, *leaves)


mlir.register_lowering(_deferred_p, _lower)
