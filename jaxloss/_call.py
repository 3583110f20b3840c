"""A checked call of a loss: from its inputs to a `Loss` on each device."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxloss._arguments import Inputs, choice
from jaxloss._axes import WIDE, classes_last, original_axis
from jaxloss._backends import IMPLEMENTATIONS, Dispatch, Implementation
from jaxloss._distribute import distribute
from jaxloss._evaluate import evaluate
from jaxloss._layout import MeshLayout
from jaxloss._rules import (
    Loss,
)
from jaxloss._shards import Shards
from jaxloss._stored import as_stored
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.arithmetic.objective import Objective
from jaxloss_kernels.head import Head
from jaxloss_kernels.source import Arrays, Logits
from jaxloss_kernels.tiles import accumulator_type

_PROJECTED = ("hidden", "head", "bias", "teacher_hidden", "teacher_head", "teacher_bias")


@dataclass(frozen=True)
class Call:
    """Everything static about a call."""

    objective: Objective
    reduction: str
    layout: MeshLayout | None
    implementation: Implementation
    head: Head | None = None
    axes: tuple[int, ...] = ()  # the class axes of the logits

    def __post_init__(self) -> None:
        choice("implementation", self.implementation, IMPLEMENTATIONS)


@partial(jax.jit, static_argnums=0)
def run(call: Call, inputs: Inputs) -> Any:
    """The loss, with the entropy or the `RowStats` beside it if the objective has them."""
    transposed = call.head.transposed if call.head else frozenset()
    with jax.named_scope("jaxloss"):
        inputs = classes_last(as_stored(inputs), call.axes)
        return distribute(partial(_on_device, call), inputs, call.layout, transposed)


def _on_device(call: Call, shards: Shards, inputs: Inputs) -> Any:
    if call.head is None:
        return evaluate(*_held_logits(call, shards, inputs), inputs, call.reduction)
    rows = inputs["hidden"].shape[:-1]
    if shards.automatic and rows:
        # Merging row axes that the compiler has split would gather them.
        return evaluate(*_fused_head(call, call.head, shards, inputs), inputs, call.reduction)
    per_row = ("hidden", "teacher_hidden", "label", "weights")
    flat = {
        name: x.reshape(math.prod(rows), *x.shape[len(rows) :]) if name in per_row else x
        for name, x in inputs.items()
    }
    results = evaluate(*_fused_head(call, call.head, shards, flat), flat, call.reduction)
    return jax.tree.map(lambda x: x.reshape(rows) if x.ndim else x, results)


def _held_logits(call: Call, shards: Shards, inputs: Inputs) -> tuple[Loss, Arrays]:
    arrays = {name: inputs[name] for name in WIDE if name in inputs}
    logits = arrays["logits"]
    if accumulator_type(*(x.dtype for x in arrays.values())) == jnp.float64:
        logits = arrays["logits"] = logits.astype(jnp.float64)
    matrix = jax.ShapeDtypeStruct((math.prod(logits.shape[:-1]), logits.shape[-1]), logits.dtype)
    kind = "cross_entropy" if isinstance(call.objective, CrossEntropy) else "distillation"
    axis = original_axis(logits.ndim - 1, call.axes)
    dispatch = Dispatch(call.implementation, kind, matrix, shards, axis)
    return Loss(call.objective, Logits(), dispatch), arrays


def _fused_head(call: Call, head: Head, shards: Shards, inputs: Inputs) -> tuple[Loss, Arrays]:
    arrays = {name: inputs[name] for name in _PROJECTED if name in inputs}
    classes = arrays["head"].shape[0 if "head" in head.transposed else 1]
    shape = (math.prod(arrays["hidden"].shape[:-1]), classes)
    matrix = jax.ShapeDtypeStruct(shape, accumulator_type(*(x.dtype for x in arrays.values())))
    source = replace(head, whole_rows=shards.automatic)
    dispatch = Dispatch(call.implementation, "head", matrix, shards)
    return Loss(call.objective, source, dispatch), arrays
