"""What lowering knows of the program around a call. It may change a call's speed, and no more."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
from jax import Array
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxloss._primitives.identity import identity_primitive

Origin = Literal["computed", "stored", "donated"]
"""Of logits. XLA may never store computed ones, and donated ones may be overwritten."""

_ORIGIN = "jaxloss.origin"
_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
_STORING = ("stablehlo.dot_general", "stablehlo.optimization_barrier")
_VIEWS = ("stablehlo.reshape", "sdy.sharding_constraint")


class Program(NamedTuple):
    platform: str | None  # None for any that has no back end of its own
    module: ir.Module  # as far as it has been built
    exported: bool  # and so may be compiled for other devices
    devices: Sequence[Any]  # of the platform's client, if there is one
    splits: int  # over how many devices the compiler may yet split the call's arrays
    origin: Origin  # of the latest call's logits
    mapped: bool = False  # whether the call is under `vmap`

    @classmethod
    def of(cls, context: Any, platform: str | None) -> Self:
        whole = context.module_context
        axes, notes = whole.axis_context, whole.module.operation.attributes
        if hasattr(axes, "manual_axes"):
            splits = math.prod(n for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
        else:
            splits = axes.num_devices
        return cls(
            platform,
            whole.module,
            whole.lowering_parameters.for_export,
            whole.backend.devices() if whole.backend else (),
            splits,
            notes[_ORIGIN].value if _ORIGIN in notes else "stored",
        )


def noting_origin(logits: Array) -> Array:
    """`logits`. A call is lowered as a function that cannot see its caller, so this goes before."""
    return _note_p.bind(logits) if isinstance(logits, jax.core.Tracer) else logits


def _origin(value: Any) -> Origin:
    if not isinstance(value.owner, ir.Block):
        if value.owner.name in _VIEWS:
            return _origin(value.owner.operands[0])
        return "stored" if value.owner.name in _STORING else "computed"
    function: Any = value.owner.owner
    if function.operation.name != "func.func" or function.name.value != "main":
        return "computed"
    index = ir.BlockArgument(value).arg_number
    marks = function.arg_attrs[index] if "arg_attrs" in function.attributes else ()
    return "donated" if any(mark in marks for mark in _DONATION_MARKS) else "stored"


def _note(context: Any, logits: Any) -> list[Any]:
    whole, origin = context.module_context, _origin(logits)
    notes = whole.module.operation.attributes
    if _ORIGIN in notes and notes[_ORIGIN].value != origin:
        # JAX would reuse what it lowered for an earlier call of the same shapes.
        whole.cached_primitive_lowerings.clear()
        whole.lowering_cache.clear()
    notes[_ORIGIN] = ir.StringAttr.get(origin)
    return [logits]


_note_p = identity_primitive("jaxloss_origin")
mlir.register_lowering(_note_p, _note, cacheable=False)
