"""A loss on one device: its rows are weighed, run through the fitting rule, and reduced."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._inputs.arguments import Reduction
from jaxloss._inputs.table import Inputs, Per, described, read_by
from jaxloss._layout.shards import Shards
from jaxloss._run.call import Call
from jaxloss._run.eager import eagerly
from jaxloss._run.folding import folding_vmap
from jaxloss._run.rules import Pipeline, may_count
from jaxloss._run.weighted import Weighted, lazily
from jaxloss._run.weights import RowWeights, Weighing, divided, weigh
from jaxloss._stats import RowStats
from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.arithmetic.ranking import UNRANKED
from jaxloss_kernels.operands import from_column
from jaxloss_kernels.product import spoiled
from jaxloss_kernels.source import Source
from jaxloss_kernels.tiles import Row, accumulator_type


@dataclass(frozen=True)
class LossCall(Call):
    """Gives the loss, with the entropy or the `RowStats` beside it if the objective has them."""

    objective: Objective
    source: Source
    reduction: Reduction

    @property
    def results(self) -> Any:
        loss = Per.ROW if self.reduction == "none" else Per.CALL
        return (loss, Per.ROW) if self.objective.statistics else loss

    @property
    def transposed(self) -> frozenset[str]:
        return self.source.transposed

    def on_device(self, shards: Shards, inputs: Inputs) -> Any:
        if not self.source.tiled or inputs["hidden"].ndim > 1:
            return self._evaluate(shards, inputs)
        # The head's passes tell a row's entry from a scalar by its axes.
        one_row = {
            name: x[None]
            for name, x in inputs.items()
            if described(name).per in (Per.ROW, Per.STATE)
        }
        return jax.tree.map(jnp.squeeze, self._evaluate(shards, inputs | one_row))

    def _evaluate(self, shards: Shards, inputs: Inputs) -> Any:
        objective, source, reduction = self.objective, self.source, self.reduction
        arrays, logits = source.prepared(read_by("source", inputs))
        dispatch = self.dispatch(objective.name, arrays, logits, shards, source.tiled)
        pipeline = Pipeline(objective, source, dispatch)
        weighing = Weighing(inputs, shards, reduction)
        weights = weighing.row_weights(logits.shape, accumulator_type(logits.dtype))
        row = _row(shards, inputs, weights, logits.shape[-1], objective.statistics)
        arrays, (row, scale) = shards.spread(arrays, (row, weights.scale))

        fixed_mean = reduction == "mean" and not weighing.may_be_learned
        in_advance = _in_one_pass(pipeline, reduction) or (source.keeps_gradients and fixed_mean)
        if in_advance and reduction == "mean":
            # Dividing first leaves a cotangent of 1, which costs no pass over the gradient.
            scale = divided(scale, weighing.divisor(weights.weight))
        score = eagerly if in_advance or source.keeps_gradients else lazily
        how = Weighted(pipeline, None if reduction == "none" else ())
        total, outputs, measured = folding_vmap(score, how, (arrays, row, scale))
        judged = weights.with_targets(objective.target_sums(measured))
        if objective.judges_targets:
            result, weights = weighing.of_losses(outputs["loss"], judged), judged
        elif in_advance:
            result = shards.sum_over_batch(total)
        else:
            result = weighing.reduced(total, outputs["loss"], judged)
        if objective.statistics:
            return result, _row_stats(outputs, measured, weights)
        return (
            (result, weigh(outputs["entropy"], scale, scale == 0))
            if "entropy" in outputs
            else result
        )


def _row(shards: Shards, inputs: Inputs, weights: RowWeights, width: int, statistics: bool) -> Row:
    """What the tile arithmetic needs to know of each row. Only the numeric options have a range."""
    row = {
        name: x.astype(weights.weight.dtype if described(name).valid else jnp.int32)
        for name, x in read_by("arithmetic", inputs).items()
    }
    scored = weights.real if statistics else weights.real & may_count(weights.weight)
    # Invalid rows that count are computed too, so that their gradients are NaN.
    row["counted"] = (scored | (weights.weight != 0)).astype(jnp.int32)
    first_column = shards.first_column(width)
    row = from_column(row, first_column)
    return row | {"first_column": first_column} if statistics else row


def _in_one_pass(pipeline: Pipeline, reduction: Reduction) -> bool:
    """Whether held logits are read once for value and gradient.

    Not in float16, whose gradient would underflow before a loss scale could reach it.
    """
    return (
        not pipeline.source.tiled
        and reduction != "none"
        and not pipeline.objective.judges_targets
        and pipeline.objective.single_fold() is not None
        and pipeline.dispatch.expects_gpu_kernel
        and pipeline.dispatch.logits.dtype != jnp.float16
    )


def _row_stats(outputs: Row, measured: Measured, weights: RowWeights) -> RowStats:
    def of_valid_rows(x: Array) -> Array:
        return jnp.where(weights.real, x, 0)

    def figure(name: str) -> Array:
        invalid = jnp.isnan(weights.scale)
        x = jnp.where(weights.real | invalid, outputs[name], 0)
        return spoiled(invalid | jnp.isnan(x), x)

    return RowStats(
        loss=figure("plain_loss"),
        weight=weights.given,
        log_prob=figure("log_prob"),
        logsumexp=figure("logsumexp"),
        entropy=figure("entropy"),
        prediction=of_valid_rows(measured.figures["prediction"]),
        # This marks an invalid label at any weight, since `Metrics` may be told to count its row.
        rank=jnp.where(weights.mislabelled, UNRANKED, of_valid_rows(measured.figures["rank"])),
        valid=weights.real,
    )
