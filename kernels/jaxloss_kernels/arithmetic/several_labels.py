"""The log-probabilities of several classes of each row, `row["listed"]`.

The back ends fold and write as if there were no label. The listed logits are picked beside the
fold, and a `patch` of exact values replaces their columns of the gradient.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy, Totals, totals_from_maximum
from jaxloss_kernels.arithmetic.normalizer import Lead, gap, logits, scaling_terms, shift_of
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.differentiable import DIFFERENTIABLE
from jaxloss_kernels.elementary import expm1
from jaxloss_kernels.operands import for_entries
from jaxloss_kernels.tiles import Fold, Math, Row, Summary, Sums, Tile

LOG_OF_MOST = -0.5  # a probability of 0.6, which only one class can have


def _listed_logits(tile: Tile) -> Sums:
    return {"listed_logit": logits(tile)}


def _without_repeats(columns: Array, cotangents: Array, x: Array) -> tuple[Array, Array, Array]:
    """Sorted by column. Of equal ones the last has the sum of their cotangents, and others none."""
    columns, cotangents, x = lax.sort((columns, cotangents, x), is_stable=False)

    def within_run(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    _, sums = lax.associative_scan(within_run, (columns, cotangents), axis=columns.ndim - 1)
    last = columns != jnp.concatenate([columns[..., 1:], columns[..., -1:] - 1], -1)
    return jnp.where(last, columns, -1), jnp.where(last, sums, 0), x


@dataclass(frozen=True)
class SeveralLabels(CrossEntropy):
    """Its output `log_prob` has a last axis, and is 0 where `row["entries"]` is. It has no loss."""

    scores: bool = True

    name = "several_labels"

    @property
    def _lead(self) -> Lead:
        return "maximum"

    def single_fold(self) -> Fold:
        return Fold(self.name, self._terms, logits, self._rescale, at_listed=_listed_logits)

    def _totals(self, summary: Summary, row: Row, math: Math) -> Totals:
        return totals_from_maximum(summary, math)

    def _log_probs(self, x: Array, summary: Summary, row: Row, math: Math) -> Array:
        shift, log_total = shift_of(summary, math), self._totals(summary, row, math).log_total
        return gap(x, shift[..., None], for_entries(row, x), math) - log_total[..., None]

    def outputs(self, measured: Measured, row: Row) -> Row:
        summary, outputs = measured.summary, super().outputs(measured, row)
        del outputs["loss"]
        log_probs = self._log_probs(summary.sums["listed_logit"], summary, row, DIFFERENTIABLE)
        real = (row["entries"] != 0) & (row["counted"] != 0)[..., None]
        return outputs | {"log_prob": jnp.where(real, log_probs, 0.0)}

    def coefficients(self, measured: Measured, row: Row, cotangents: Row, math: Math) -> Row:
        real = row["entries"] != 0
        x = jnp.where(real, measured.summary.sums["listed_logit"], -jnp.inf)
        given = jnp.where(real, cotangents.get("log_prob", jnp.zeros_like(x)), 0)
        columns, own, x = _without_repeats(row["listed"], given, x)
        # A row is live by any cotangent, also if those of its entries add up to 0.
        sums = {"log_prob": own.sum(-1), "entries": jnp.abs(given).sum(-1)}
        found = super().coefficients(measured, row, cotangents | sums, math)

        log_prob = self._log_probs(x, measured.summary, row, math)
        # Beside a probability near 1, the other entries' cotangents must not be lost in its own.
        likely = log_prob > LOG_OF_MOST
        beside_likely = jnp.where(likely, 0, own).sum(-1, keepdims=True)
        others = jnp.where(likely, beside_likely, sums["log_prob"][..., None] - own)
        seen = for_entries(row | found, x)
        seen.pop("num_classes", None)
        seen["miss"] = others * math.exp(log_prob) + own * expm1(log_prob)
        patch = self.gradient(Tile({"logits": x}, seen, columns, True, math))
        own = jnp.where(seen["live"] != 0, own, 0)
        of_options = scaling_terms(own, x, seen["shift"], seen, math)
        patches = {f"patch_{name}": terms for name, terms in of_options.items()}
        return found | patches | {"listed": columns, "patch": patch}

    def gradient_bound(self, row: Row) -> Array:
        # `miss` bounds the other classes only if the likeliest one is listed.
        unlisted = super().gradient_bound(row | {"miss": row["pull"]})
        return jnp.maximum(unlisted, jnp.abs(row["patch"]).max(-1))


class Likeliest(SeveralLabels):
    """Of the classes that the head's search for the largest logits has listed."""

    finds_classes = True
