"""The calls that give log-probabilities: of labels, or of each row's likeliest classes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._inputs.table import Per
from jaxloss._run.folding import folding_vmap
from jaxloss._run.loss import LossCall, Prepared
from jaxloss._run.rules import row_outputs
from jaxloss._run.weighted import Point, Scores, Weighted
from jaxloss._run.weights import weigh
from jaxloss_kernels.head import Head


def _weighed(values: Array, point: Point) -> Array:
    """0 in dropped rows and NaN in invalid ones."""
    weights = point[2]["weights"]
    weights = weights[..., None] if values.ndim > weights.ndim else weights
    return weigh(values, weights, weights == 0)


def _of_listed(how: Weighted, point: Point, known: Any = None) -> Scores:
    arrays, row, _ = point
    outputs, measured, _ = row_outputs(how.pipeline, frozenset(), arrays, row, None, known)
    return _weighed(outputs["log_prob"], point), outputs, measured


@dataclass(frozen=True)
class LogProbsCall(LossCall):
    """With the entropy beside them if the objective has it."""

    results = Per.ROW

    def evaluate(self, prepared: Prepared) -> Any:
        if "listed" in prepared.point[1]:
            how = Weighted(prepared.pipeline, None)
            log_probs, outputs, _ = folding_vmap(_of_listed, how, prepared.point)
        else:
            losses, outputs, *_ = self.scored(prepared)
            log_probs = 0 - losses  # negation would give ignored rows -0
        if "entropy" not in outputs:
            return log_probs
        return log_probs, _weighed(outputs["entropy"], prepared.point)


@dataclass(frozen=True)
class TopKCall(LossCall):
    """Its derivatives are those of several labels, the ids that it finds."""

    source: Head
    k: int

    results = Per.ROW

    def evaluate(self, prepared: Prepared) -> tuple[Array, Array]:
        how = Weighted(prepared.pipeline, None)
        log_probs, _, measured = folding_vmap(self._of_best, how, prepared.point)
        return log_probs, measured.figures["ids"]

    def _of_best(self, how: Weighted, point: Point) -> Scores:
        arrays, row, outer = point
        search = partial(self.source.measure_best, k=self.k)
        measured = how.pipeline.run(search, *lax.stop_gradient((arrays, row)))
        present = measured.summary.sums["listed_logit"] != -jnp.inf
        listed = measured.figures["ids"] - row["first_column"]
        row = row | {"listed": listed, "entries": present.astype(jnp.int32)}
        log_probs, outputs, _ = _of_listed(how, (arrays, row, outer), measured)
        return jnp.where(present, log_probs, -jnp.inf), outputs, measured
