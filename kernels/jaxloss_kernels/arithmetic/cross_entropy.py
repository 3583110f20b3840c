"""Cross-entropy: its statistics, its row loss and its gradient.

With `c` a logit's gap from the shift after the cap, `d = c / temperature` and `e = exp(d)`, a row
is described by these sums:

    rest, ties       of e, with the leading term apart (see `normalizer`)
    label_logit      the raw logit of an integer label
    mass, fit        of dense targets t, and of t * c; `negative` is below 0 if any t is
    count, depth     of present classes, and of their c, for label smoothing
    whole, moment    of e and of e * d, for the entropy

The sums of `c` are tempered afterwards, since a logit that is masked with the lowest finite number
would overflow at a temperature below 1.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.arithmetic import ranking
from jaxloss_kernels.arithmetic.normalizer import (
    Lead,
    capped_gap,
    exponential_terms,
    gap,
    is_present,
    logits,
    rescale_exponentials,
    scaled_logit,
    scaling_terms,
    settle,
    shift_of,
    tempered,
    total_beyond_one,
    unscale,
    widened,
)
from jaxloss_kernels.arithmetic.objective import FoldClasses, Measured
from jaxloss_kernels.differentiable import DIFFERENTIABLE
from jaxloss_kernels.elementary import expm1
from jaxloss_kernels.tiles import Fold, Math, Row, Shortcut, Summary, Sums, Tile

# Keeps `depth` finite when classes are masked with the lowest finite number.
DEPTH_UNIT = 2.0**24
# A loss of 35. Far beyond it, a small weight divided by the sum would underflow.
LARGEST_SHORTCUT_SUM = 2.0**50


def _in_range(summary: Summary, row: Row) -> Array:
    assert summary.shift is not None
    sound = jnp.isfinite(summary.shift) & (summary.sums["rest"] < LARGEST_SHORTCUT_SUM)
    return sound | (row["counted"] == 0)


class Totals(NamedTuple):
    """What follows from a row's sums."""

    total: Array  # the sum of exponentials; 1 for a row with no class
    log_total: Array
    loss: Array  # the plain cross-entropy
    miss: Array  # 1 less the leading class's probability


def totals_from_maximum(summary: Summary, math: Math) -> Totals:
    """As if the label were a class with the largest logit."""
    beyond = settle(total_beyond_one(summary), summary, empty=0.0)
    log_total = math.log1p(beyond)
    return Totals(1 + beyond, log_total, log_total, beyond / (1 + beyond))


@dataclass(frozen=True)
class CrossEntropy:
    """Outputs the row's loss and, with `entropy`, its entropy. Options are entries of the row."""

    dense: bool = False
    signed: bool = False  # whether dense targets may be negative, as optax's may
    entropy: bool = False
    statistics: bool = False
    scores: bool = False  # whether `log_prob` and `logsumexp` are outputs too

    name = "cross_entropy"

    @property
    def judges_targets(self) -> bool:
        return self.dense and not self.signed

    @property
    def _lead(self) -> Lead:
        return "maximum" if self.dense else "label"

    @property
    def finds_classes(self) -> bool:
        return self.statistics

    def target_sums(self, measured: Measured) -> tuple[Array, Array] | None:
        sums = measured.summary.sums
        return (sums["mass"], sums["negative"]) if self.dense else None

    def single_fold(self) -> Fold:
        fold = Fold(self.name, self._terms, logits, self._rescale)
        if self.dense:
            return fold
        # The label's logit will do as the shift, unless the sum then leaves its range.
        shortcut = None if self.entropy else Shortcut(self._terms, _in_range, "label_logit")
        return fold._replace(at_label=ranking.label_logit, shortcut=shortcut)

    def _terms(self, tile: Tile, shift: Array) -> Sums:
        math, x, shift = tile.math, logits(tile), tile.math.finite(shift)
        capped = capped_gap(x, shift, tile.row, math)
        distance = tempered(capped, tile.row, math)
        exponential = math.exp(distance)
        terms = exponential_terms(tile, x, shift, exponential, self._lead)
        if self.dense:
            targets = widened(tile, "targets")
            terms["mass"] = targets
            terms["negative"] = jnp.minimum(targets, math.constant(0.0))
            terms["fit"] = math.product(targets, capped)
        if "label_smoothing" in tile.row:
            terms["count"] = is_present(x, math)
            terms["depth"] = math.finite(capped) * math.constant(1 / DEPTH_UNIT) * terms["count"]
        if self.entropy:
            terms["whole"] = exponential
            terms["moment"] = exponential * math.exponent(distance)
        return terms

    def _rescale(self, summary: Summary, shift: Array, row: Row, math: Math) -> Sums:
        old, sums = summary.sums, rescale_exponentials(summary, shift, row, math)
        step = math.finite(capped_gap(shift_of(summary, math), math.finite(shift), row, math))
        if self.dense:
            sums["fit"] += old["mass"] * step
        if "depth" in sums:
            sums["depth"] += old["count"] * (step * (1 / DEPTH_UNIT))
        if self.entropy:
            step = math.exponent(tempered(step, row, math))
            factor = math.exp(step)
            sums["moment"] = factor * old["moment"] + (factor * step) * old["whole"]
            sums["whole"] = factor * old["whole"]
        return sums

    def _totals(self, summary: Summary, row: Row, math: Math) -> Totals:
        sums = summary.sums
        if self.dense:
            totals = totals_from_maximum(summary, math)
            loss = sums["mass"] * totals.log_total - tempered(sums["fit"], row, math)
            return totals._replace(loss=loss)
        label_gap = gap(sums["label_logit"], shift_of(summary, math), row, math)
        # Neither limit is reached in a row that counts. Others may have no label, which then reads
        # as 0, or a shortcut that failed.
        label_gap = jnp.where(label_gap > 0, 0.0, label_gap)
        rest = jnp.minimum(sums["rest"], LARGEST_SHORTCUT_SUM)
        # A loss is tiny only if the label's logit is the shift, and then this is `rest` exactly.
        beyond = settle(rest + (math.exp(label_gap) - 1), summary, empty=0.0)
        log_total = math.log1p(beyond)
        miss = jnp.where(label_gap == -jnp.inf, 1 + beyond, rest) / (1 + beyond)
        return Totals(1 + beyond, log_total, log_total - label_gap, miss)

    def _logsumexp(self, summary: Summary, totals: Totals, row: Row, math: Math) -> Array:
        """0 for a row with no class, which so has no z-loss."""
        shift = settle(shift_of(summary, math), summary, empty=0.0)
        return scaled_logit(shift, row, math) + totals.log_total

    def _has_target(self, summary: Summary, value: Array) -> Array:
        """`value`, or 0 in rows whose dense target is all zero."""
        if not self.dense:
            return value
        return jnp.where((summary.sums["mass"] == 0) & (summary.sums["negative"] == 0), 0.0, value)

    def measure(
        self, fold_classes: FoldClasses, row: Row, summary: Summary | None = None
    ) -> Measured:
        summary = summary or fold_classes(self.single_fold(), row)
        return Measured(
            summary, self._describe(fold_classes, row, summary) if self.statistics else {}
        )

    def _describe(self, fold_classes: FoldClasses, row: Row, summary: Summary) -> Row:
        """Statistics from further passes, which the compiler drops unless they are read."""
        figures = ranking.label_of_targets(fold_classes, row) if self.dense else {}
        label_logit = (figures or summary.sums)["label_logit"]
        if self.dense:
            row = row | {"label": figures["label"] - row["first_column"]}
        unsound = jnp.isnan(self._totals(summary, row, Math()).total)
        rank = jnp.where(unsound, ranking.UNRANKED, ranking.rank(fold_classes, row, label_logit))
        return figures | ranking.prediction_and_entropy(fold_classes, row) | {"rank": rank}

    def _statistics(self, measured: Measured, totals: Totals, row: Row, math: Math) -> Row:
        summary, figures = measured
        log_prob = -totals.loss
        if self.dense:
            label_gap = gap(figures["label_logit"], shift_of(summary, math), row, math)
            log_prob = label_gap - totals.log_total
        return {
            "plain_loss": totals.loss,
            "log_prob": log_prob,
            "entropy": math.log1p(figures["beyond"]) - figures["mean_gap"],
        }

    def outputs(self, measured: Measured, row: Row) -> Row:
        summary, math = measured.summary, DIFFERENTIABLE
        totals, sums = self._totals(summary, row, math), summary.sums

        def counted(value: Array) -> Array:
            return jnp.where(row["counted"] != 0, value, 0.0)

        loss = counted(totals.loss)
        if "label_smoothing" in row:
            smoothing = row["label_smoothing"]
            log_total, depth = (
                counted(self._has_target(summary, part))
                for part in (totals.log_total, sums["depth"] / jnp.maximum(sums["count"], 1))
            )
            # At full smoothing an absent label has no share in the target.
            loss = math.product(1 - smoothing, loss) + math.product(smoothing, log_total)
            loss -= tempered(math.product(smoothing, depth), row, math) * DEPTH_UNIT
        if "z_loss" in row:
            logsumexp = self._logsumexp(summary, totals, row, math)
            logsumexp = counted(self._has_target(summary, logsumexp))
            loss += math.product(math.product(row["z_loss"], logsumexp), logsumexp)
        others = self._statistics(measured, totals, row, math) if self.statistics else {}
        if self.scores:
            others["log_prob"] = -totals.loss
        if self.scores or self.statistics:
            logsumexp = self._logsumexp(summary, totals, row, math)
            others["logsumexp"] = settle(logsumexp, summary, -jnp.inf)
        if self.entropy:
            others["entropy"] = totals.log_total - sums["moment"] / totals.total
        return {"loss": loss} | {name: counted(value) for name, value in others.items()}

    def coefficients(self, measured: Measured, row: Row, cotangents: Row, math: Math) -> Row:
        summary, figures = measured
        totals, sums = self._totals(summary, row, math), summary.sums
        shift, total = shift_of(summary, math), totals.total
        if self.statistics and "entropy" in cotangents:
            # Its slope is a distance from the mean, which would cancel under a shortcut's shift.
            shift, total = figures["top"], 1 + figures["beyond"]
        cotangents = {name: self._has_target(summary, x) for name, x in cotangents.items()}
        live = reduce(jnp.logical_or, [x != 0 for x in cotangents.values()]) & (row["counted"] != 0)

        of_loss = cotangents.get("loss", jnp.zeros_like(total))
        of_target = of_loss * (1 - row["label_smoothing"]) if "label_smoothing" in row else of_loss
        if "plain_loss" in cotangents:
            of_target += cotangents["plain_loss"]
        if "log_prob" in cotangents and not self.dense:
            of_target -= cotangents["log_prob"]
        of_mass = of_target * sums["mass"] if self.dense else of_target
        found = {
            "live": jnp.where(live, 1.0, 0.0).astype(total.dtype),
            # In other rows, a shortcut's shift may be so low that the exponentials overflow.
            "shift": jnp.where(live, shift, jnp.finfo(total.dtype).max),
            "pull": of_mass / total,
            "miss": of_mass * totals.miss,
        }
        if self.dense:
            found |= {"of_target": of_target, "mass": sums["mass"]}
        if self.dense and "log_prob" in cotangents:
            label_miss = -expm1(self._statistics(measured, totals, row, math)["log_prob"])
            found["label"] = figures["label"] - row["first_column"]
            found["at_label"] = cotangents["log_prob"] * label_miss
            found["off_label"] = -cotangents["log_prob"] / total

        # Multiples of the probabilities: those that the logsumexp contributes, then all.
        spread = [cotangents["logsumexp"]] if "logsumexp" in cotangents else []
        if "z_loss" in row:
            logsumexp = self._logsumexp(summary, totals, row, math)
            spread.append(of_loss * 2 * row["z_loss"] * math.finite(logsumexp))
        if spread and "temperature" in row:
            found["offset"] = sum(spread[1:], spread[0]) / total
        if "label_smoothing" in row:
            spread.append(of_loss * row["label_smoothing"])
            found["floor"] = spread[-1] / jnp.maximum(sums["count"], 1.0)
        if "entropy" in cotangents:
            mean_gap = figures["mean_gap"] if self.statistics else sums["moment"] / total
            spread.append(cotangents["entropy"] * mean_gap)
            found["tilt"] = -cotangents["entropy"] / total
        if spread:
            found["spread"] = sum(spread[1:], spread[0]) / total
        return found

    def gradient_bound(self, row: Row) -> Array:
        terms = (jnp.abs(row[name]) for name in ("spread", "tilt", "floor") if name in row)
        lead = row["of_target"] * row["mass"] if self.dense else row["miss"]
        return tempered(sum(terms, jnp.abs(lead)), row, Math())

    def gradient(self, tile: Tile) -> Array:
        x = logits(tile)
        gradient = unscale(self._scaled_gradient(tile, x), x, tile)
        return tile.math.flagged(tile, tile.row["live"], gradient)

    def option_terms(self, tile: Tile) -> Sums:
        row, math, x = tile.row, tile.math, logits(tile)
        gradient = jnp.where(row["live"] != 0, self._scaled_gradient(tile, x), 0.0)
        terms = scaling_terms(gradient, x, row["shift"], row, math)
        if "offset" in row:
            # Only the logsumexp feels the temperature's effect on the shift itself.
            share = row["offset"] * math.exp(gap(x, row["shift"], row, math))
            peak = scaled_logit(jnp.where(share != 0, row["shift"], 0.0), row, math)
            terms["temperature"] -= jnp.where(
                row["live"] != 0, tempered(share * peak, row, math), 0.0
            )
        return terms

    def _scaled_gradient(self, tile: Tile, x: Array) -> Array:
        """The cotangent of the capped and tempered logits, in the rows that are live."""
        row = tile.row
        distance = gap(x, row["shift"], row, tile.math)
        exponential = tile.math.exp(distance)
        # At the leading class, p - t is taken as (1 - t) - (1 - p), which does not cancel.
        if self.dense:
            targets = widened(tile, "targets")
            gradient = jnp.where(
                x == row["shift"],
                row["of_target"] * (row["mass"] - targets) - row["miss"],
                row["pull"] * exponential - row["of_target"] * targets,
            )
        else:
            gradient = jnp.where(tile.is_label, -row["miss"], row["pull"] * exponential)
        if "at_label" in row:
            gradient += jnp.where(tile.is_label, row["at_label"], row["off_label"] * exponential)
        if "spread" in row:
            gradient += row["spread"] * exponential
        if "tilt" in row:
            gradient += row["tilt"] * (exponential * tile.math.exponent(distance))
        if "floor" in row:
            gradient -= jnp.where(x == -jnp.inf, 0.0, row["floor"])
        return gradient
