"""A checked call of a loss: from canonical inputs to the result, on each device."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._arguments import OPTIONS, Inputs, choice, is_floating
from jaxloss._axes import WIDE, classes_last, original_axis, with_stored_logits
from jaxloss._backends import IMPLEMENTATIONS, Dispatch, Implementation
from jaxloss._distribute import distribute
from jaxloss._layout import MeshLayout
from jaxloss._rules import (
    Loss,
    eagerly_weighted_losses,
    may_count,
    row_outputs,
    weigh,
    weighted_losses,
)
from jaxloss._shards import Shards
from jaxloss._stats import RowStats
from jaxloss._weights import (
    RowWeights,
    divided,
    divisor,
    divisor_weight,
    reduced,
    row_weights,
    with_targets,
)
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.engine import from_column
from jaxloss_kernels.head import Head
from jaxloss_kernels.source import Arrays, Logits
from jaxloss_kernels.tiles import Row, accumulator_type

_PROJECTED = ("hidden", "head", "bias", "teacher_hidden", "teacher_head", "teacher_bias")
_ROW_OPTIONS = OPTIONS.keys() - {"denominator"}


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

    def has(self, trait: str) -> bool:
        return isinstance(self.objective, CrossEntropy) and getattr(self.objective, trait)


@partial(jax.jit, static_argnums=0)
def run(call: Call, inputs: Inputs) -> Any:
    """The loss, with the entropy or the `RowStats` beside it if the objective has them."""
    transposed = call.head.transposed if call.head else frozenset()
    with jax.named_scope("jaxloss"):
        inputs = classes_last(with_stored_logits(inputs), call.axes)
        return distribute(partial(_on_device, call), inputs, call.layout, transposed)


def _on_device(call: Call, shards: Shards, inputs: Inputs) -> Any:
    if call.head is None:
        return _evaluate(call, shards, inputs, *_held_logits(call, shards, inputs))
    rows = inputs["hidden"].shape[:-1]
    if shards.automatic and rows:
        # Merging row axes that the compiler has split would gather them.
        return _evaluate(call, shards, inputs, *_fused_head(call, call.head, shards, inputs))
    per_row = ("hidden", "teacher_hidden", "label", "weights")
    flat = {
        name: x.reshape(math.prod(rows), *x.shape[len(rows) :]) if name in per_row else x
        for name, x in inputs.items()
    }
    results = _evaluate(call, shards, flat, *_fused_head(call, call.head, shards, flat))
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


def _row(call: Call, shards: Shards, inputs: Inputs, weights: RowWeights, width: int) -> Row:
    """What the tile arithmetic needs to know of each row."""
    dtype = weights.weight.dtype
    row = {name: inputs[name].astype(dtype) for name in _ROW_OPTIONS if name in inputs}
    row |= {
        name: inputs[name].astype(jnp.int32) for name in ("label", "num_classes") if name in inputs
    }
    # Invalid rows that count are computed too, so that their gradients are NaN.
    scored = weights.real if call.has("statistics") else weights.real & may_count(weights.weight)
    row["counted"] = (scored | (weights.weight != 0)).astype(jnp.int32)
    first_column = shards.first_column(width)
    row = from_column(row, first_column)
    return row | {"first_column": first_column} if call.has("statistics") else row


def _evaluate(call: Call, shards: Shards, inputs: Inputs, loss: Loss, arrays: Arrays) -> Any:
    rows = arrays["hidden" if call.head else "logits"].shape[:-1]
    width, dtype = loss.dispatch.logits.shape[1], accumulator_type(loss.dispatch.logits.dtype)
    weights = row_weights(inputs, shards, rows, width, dtype, call.reduction)
    row = _row(call, shards, inputs, weights, width)
    arrays, (row, scale) = shards.spread(arrays, (row, weights.scale))

    if call.has("entropy"):
        outputs, _ = row_outputs(loss, arrays, row)
        return tuple(weigh(output, scale, scale == 0) for output in outputs)
    if call.has("dense"):
        (losses,), measured = row_outputs(loss, arrays, row)
        if call.has("signed"):
            return weigh(losses, scale, scale == 0)
        sums = measured["summary"].sums
        weights, dropped = with_targets(weights, sums["mass"], sums["negative"])
        weight = divisor_weight(weights, losses, dropped)
        result = reduced(
            weigh(losses, weights.scale, dropped), weight, inputs, shards, call.reduction
        )
    elif _in_one_pass(call, loss) or _has_fixed_mean(call, inputs):
        if call.reduction == "mean":
            # Dividing first leaves a cotangent of 1, which costs no pass over the gradient.
            scale = divided(scale, divisor(weights.weight, inputs, shards))
        total, measured = eagerly_weighted_losses(loss, True, arrays, row, scale)
        result = shards.sum_over_batch(total)
    else:
        weighing = eagerly_weighted_losses if _keeps_gradients(call) else weighted_losses
        weighted, measured = weighing(loss, call.reduction != "none", arrays, row, scale)
        (losses,) = call.objective.outputs(measured, row)
        weight = divisor_weight(weights, losses, weights.weight == 0)
        if "taught" in measured:
            weight = jnp.where(measured["taught"] == 0, 0.0, weight)
        result = reduced(weighted, weight, inputs, shards, call.reduction)
    return (result, _row_stats(measured, weights)) if call.has("statistics") else result


def _keeps_gradients(call: Call) -> bool:
    return call.head is not None and call.head.strategy != "memory"


def _has_fixed_mean(call: Call, inputs: Inputs) -> bool:
    """Whether the head's kept gradients can be divided in advance, as no weight may be learned."""
    weights = (inputs[name] for name in ("weights", "class_weights") if name in inputs)
    return (
        _keeps_gradients(call) and call.reduction == "mean" and not any(map(is_floating, weights))
    )


def _in_one_pass(call: Call, loss: Loss) -> bool:
    """Whether held logits are read once for value and gradient.

    Not in float16, whose gradient would underflow before a loss scale could reach it.
    """
    return (
        call.head is None
        and call.reduction != "none"
        and call.objective.single_fold() is not None
        and loss.dispatch.expects_gpu_kernel
        and loss.dispatch.logits.dtype != jnp.float16
    )


def _row_stats(measured: Measured, weights: RowWeights) -> RowStats:
    def of_valid_rows(x: Array) -> Array:
        return jnp.where(weights.real, x, 0)

    statistics = jax.tree.map(of_valid_rows, measured["statistics"])
    statistics["loss"] = jnp.where(jnp.isnan(weights.scale), jnp.nan, statistics["loss"])
    return lax.stop_gradient(RowStats(**statistics, weight=weights.given, valid=weights.real))
