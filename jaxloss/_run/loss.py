"""A loss on one device: its rows are weighed, run through the fitting rule, and reduced."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxloss._inputs.arguments import Reduction
from jaxloss._inputs.table import IGNORED, Inputs, Per, described, is_shared, read_by
from jaxloss._layout.shards import Shards
from jaxloss._run.call import Call
from jaxloss._run.eager import eagerly
from jaxloss._run.folding import folding_vmap
from jaxloss._run.rules import Pipeline, may_count
from jaxloss._run.weighted import Point, Weighted, lazily
from jaxloss._run.weights import RowWeights, Weighing, divided
from jaxloss._stats import RowStats
from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.arithmetic.ranking import UNRANKED
from jaxloss_kernels.operands import from_column
from jaxloss_kernels.product import spoiled
from jaxloss_kernels.source import Source
from jaxloss_kernels.tiles import Row, accumulator_type


class Prepared(NamedTuple):
    """One device's inputs, as the derivative rules take them."""

    pipeline: Pipeline
    weighing: Weighing
    weights: RowWeights
    point: Point


@dataclass(frozen=True)
class LossCall(Call):
    """Gives the loss, with the `RowStats` beside it if the objective has them."""

    objective: Objective
    source: Source
    reduction: Reduction

    @property
    def results(self) -> Any:
        return (self.loss_axes, Per.ROW) if self.objective.statistics else self.loss_axes

    @property
    def loss_axes(self) -> Per:
        return Per.ROW if self.reduction == "none" else Per.CALL

    @property
    def transposed(self) -> frozenset[str]:
        return self.source.transposed

    @property
    def operand_type(self) -> DTypeLike | None:
        return self.source.dtype

    def on_device(self, shards: Shards, inputs: Inputs) -> Any:
        if not self.source.tiled or inputs["hidden"].ndim > 1:
            return self.evaluate(self._prepared(shards, inputs))
        # The head's passes tell a row's entry from a scalar by its axes.
        one_row = {
            name: x[None]
            for name, x in inputs.items()
            if described(name).per in (Per.ROW, Per.STATE)
        }
        found = self.on_device(shards, inputs | one_row)
        return jax.tree.map(lambda x: x[0] if x.ndim else x, found)

    def evaluate(self, prepared: Prepared) -> Any:
        loss, outputs, measured, weights = self.scored(prepared)
        return (loss, _row_stats(outputs, measured, weights)) if self.objective.statistics else loss

    def _prepared(self, shards: Shards, inputs: Inputs) -> Prepared:
        objective, source = self.objective, self.source
        arrays, logits = source.prepared(read_by("source", inputs))
        dispatch = self.dispatch(objective.name, arrays, logits, shards, source.tiled)
        weighing = Weighing(inputs, shards, self.reduction)
        weights = weighing.row_weights(logits.shape, accumulator_type(logits.dtype))
        row = _row(shards, inputs, weights, logits.shape[-1], objective)
        outer = read_by("function", inputs) | {"weights": weights.scale}
        arrays, (row, spread) = shards.spread(arrays, (row, outer))
        outer |= {name: x for name, x in spread.items() if not is_shared(name)}
        return Prepared(
            Pipeline(objective, source, dispatch), weighing, weights, (arrays, row, outer)
        )

    def scored(self, prepared: Prepared) -> tuple[Array, Row, Measured, RowWeights]:
        """The reduced loss, what it was made from, and the weights as the targets leave them."""
        (pipeline, weighing, weights, (arrays, row, outer)), reduction = prepared, self.reduction
        objective, source, function = self.objective, self.source, pipeline.function
        # Excluding all of a teacher's classes drops a row, which only its logits tell.
        may_drop = "exclude" in row and "teacher_head" in arrays
        fixed_mean = reduction == "mean" and not weighing.may_be_learned and not may_drop
        ahead = source.keeps_gradients and not (function and function.has_own_backward_pass)
        in_advance = _in_one_pass(pipeline, reduction) or (ahead and fixed_mean)
        if in_advance and reduction == "mean":
            # Dividing first leaves a cotangent of 1, which costs no pass over the gradient.
            outer = outer | {"weights": divided(outer["weights"], weighing.divisor(weights.weight))}
        score = eagerly if in_advance or ahead else lazily
        how = Weighted(pipeline, None if reduction == "none" else ())
        total, outputs, measured = folding_vmap(score, how, (arrays, row, outer))
        judged = weights.with_targets(objective.target_sums(measured))
        if objective.judges_targets:
            loss = weighing.of_losses(outputs["loss"], judged)
        elif in_advance:
            loss = weighing.shards.sum_over_batch(total)
        else:
            loss = weighing.reduced(total, pipeline.losses(outputs, row, outer), judged)
        return loss, outputs, measured, judged


def _row(
    shards: Shards, inputs: Inputs, weights: RowWeights, width: int, objective: Objective
) -> Row:
    """What the tile arithmetic needs to know of each row."""
    scored = weights.real if objective.statistics else weights.real & may_count(weights.weight)
    # Invalid rows that count are computed too, so that their gradients are NaN.
    counted = scored | (weights.weight != 0)

    def entry(name: str, x: Array) -> Array:
        if (valid := described(name).valid) is None:  # only the numeric options have a range
            return x.astype(jnp.int32)
        x = x.astype(weights.weight.dtype)
        # A row's invalid option spoils its weight instead, which a caller can still mask.
        return jnp.where(valid.holds(x), x, described(name).fill) if x.ndim else x

    row = {name: entry(name, x) for name, x in read_by("arithmetic", inputs).items()}
    row["counted"] = counted.astype(jnp.int32)
    if "listed" in row:
        row["entries"] = (row["listed"] != IGNORED).astype(jnp.int32)
    first_column = shards.first_column(width)
    row = from_column(row, first_column)
    return row | {"first_column": first_column} if objective.finds_classes else row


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
        invalid = jnp.isnan(weights.scale) | (weights.real & weights.invalid)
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
