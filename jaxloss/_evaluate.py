"""On one device: a loss's rows are weighed, run through the fitting rule, and reduced."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._arguments import OPTIONS, Inputs, is_floating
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
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.arithmetic.ranking import UNRANKED
from jaxloss_kernels.engine import from_column
from jaxloss_kernels.head import Head
from jaxloss_kernels.product import nan_where
from jaxloss_kernels.source import Arrays
from jaxloss_kernels.tiles import Row, accumulator_type


def evaluate(loss: Loss, arrays: Arrays, inputs: Inputs, reduction: str) -> Any:
    """`arrays` are the inputs that the loss's source reads."""
    shards, width = loss.dispatch.shards, loss.dispatch.logits.shape[1]
    rows = arrays["logits" if "logits" in arrays else "hidden"].shape[:-1]
    # A divergence has none of the extras that a cross-entropy may have.
    extras = loss.objective if isinstance(loss.objective, CrossEntropy) else CrossEntropy()
    dtype = accumulator_type(loss.dispatch.logits.dtype)
    weights = row_weights(inputs, shards, rows, width, dtype, reduction)
    row = _row(shards, inputs, weights, width, extras.statistics)
    arrays, (row, scale) = shards.spread(arrays, (row, weights.scale))

    if extras.entropy or extras.signed:
        outputs = [weigh(x, scale, scale == 0) for x in row_outputs(loss, arrays, row)[0]]
        return tuple(outputs) if extras.entropy else outputs[0]
    if extras.dense:
        (losses,), measured = row_outputs(loss, arrays, row)
        sums = measured["summary"].sums
        weights, dropped = with_targets(weights, sums["mass"], sums["negative"])
        weight = divisor_weight(weights, losses, dropped)
        result = reduced(weigh(losses, weights.scale, dropped), weight, inputs, shards, reduction)
    elif _in_one_pass(loss, reduction) or _has_fixed_mean(loss, inputs, reduction):
        if reduction == "mean":
            # Dividing first leaves a cotangent of 1, which costs no pass over the gradient.
            scale = divided(scale, divisor(weights.weight, inputs, shards))
        total, measured = eagerly_weighted_losses(loss, True, arrays, row, scale)
        result = shards.sum_over_batch(total)
    else:
        weighing = eagerly_weighted_losses if _keeps_gradients(loss) else weighted_losses
        weighted, measured = weighing(loss, reduction != "none", arrays, row, scale)
        (losses,) = loss.objective.outputs(measured, row)
        weight = divisor_weight(weights, losses, weights.weight == 0)
        if "taught" in measured:
            weight = jnp.where(measured["taught"] == 0, 0.0, weight)
        result = reduced(weighted, weight, inputs, shards, reduction)
    return (result, _row_stats(measured, weights)) if extras.statistics else result


def _row(shards: Shards, inputs: Inputs, weights: RowWeights, width: int, statistics: bool) -> Row:
    """What the tile arithmetic needs to know of each row."""
    options = (name for name in OPTIONS if name in inputs and name != "denominator")
    row = {name: inputs[name].astype(weights.weight.dtype) for name in options}
    row |= {name: jnp.int32(inputs[name]) for name in ("label", "num_classes") if name in inputs}
    scored = weights.real if statistics else weights.real & may_count(weights.weight)
    # Invalid rows that count are computed too, so that their gradients are NaN.
    row["counted"] = (scored | (weights.weight != 0)).astype(jnp.int32)
    first_column = shards.first_column(width)
    row = from_column(row, first_column)
    return row | {"first_column": first_column} if statistics else row


def _keeps_gradients(loss: Loss) -> bool:
    return isinstance(loss.source, Head) and loss.source.strategy != "memory"


def _has_fixed_mean(loss: Loss, inputs: Inputs, reduction: str) -> bool:
    """Whether the head's kept gradients can be divided in advance, as no weight may be learned."""
    weights = (inputs[name] for name in ("weights", "class_weights") if name in inputs)
    return _keeps_gradients(loss) and reduction == "mean" and not any(map(is_floating, weights))


def _in_one_pass(loss: Loss, reduction: str) -> bool:
    """Whether held logits are read once for value and gradient.

    Not in float16, whose gradient would underflow before a loss scale could reach it.
    """
    return (
        not isinstance(loss.source, Head)
        and reduction != "none"
        and loss.objective.single_fold() is not None
        and loss.dispatch.expects_gpu_kernel
        and loss.dispatch.logits.dtype != jnp.float16
    )


def _row_stats(measured: Measured, weights: RowWeights) -> RowStats:
    def of_valid_rows(x: Array) -> Array:
        return jnp.where(weights.real, x, 0)

    statistics = jax.tree.map(of_valid_rows, measured["statistics"])
    for name in ("loss", "log_prob", "logsumexp", "entropy"):
        statistics[name] = nan_where(jnp.isnan(weights.scale), statistics[name])
    # This marks an invalid label at any weight, since `Metrics` may be told to count its row.
    statistics["rank"] = jnp.where(weights.mislabelled, UNRANKED, statistics["rank"])
    return lax.stop_gradient(RowStats(**statistics, weight=weights.given, valid=weights.real))
