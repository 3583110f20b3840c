"""Divergences between a student's `logits` and a `teacher`'s: KL both ways and Jensen-Shannon."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss_kernels import elementary
from jaxloss_kernels.arithmetic.normalizer import (
    SERIES_RADIUS,
    exp_excess,
    gap,
    logits,
    normalizer_fold,
    scaling_terms,
    settle,
    shift_of,
    tempered,
    unscale,
)
from jaxloss_kernels.arithmetic.objective import FoldClasses, Measured
from jaxloss_kernels.tiles import Fold, Math, Row, Summary, Sums, Tile


class Distribution(NamedTuple):
    probability: Array
    log: Array  # finite: 0 stands in where the class is absent
    absent: Array


def _scaling(row: Row, name: str) -> Row:
    """The row as the normalizer of `name` sees it: the teacher has a cap of its own."""
    if name == "logits":
        return row
    seen = {key: value for key, value in row.items() if key != "softcap"}
    return {**seen, "softcap": row["teacher_softcap"]} if "teacher_softcap" in row else seen


def _distribution(tile: Tile, name: str) -> Distribution:
    shift, log_total = tile.row[f"{name}_shift"], tile.row[f"{name}_log_total"]
    x = logits(tile, name)
    log, absent = gap(x, shift, _scaling(tile.row, name), tile.math) - log_total, x == -jnp.inf
    # A low temperature can take the lowest finite logit to -inf, yet its class is present.
    return Distribution(tile.math.exp(log), jnp.where(absent, 0.0, tile.math.finite(log)), absent)


def _relative_entropy(first: Distribution, second: Distribution, math: Math) -> Array:
    """Terms `a log(a / b) - a + b`, which sum to KL(first ‖ second).

    None is negative, so a small divergence is not what is left when large terms cancel.
    """
    ratio = math.exponent(first.log) - second.log
    near = jnp.abs(ratio) < SERIES_RADIUS
    term = jnp.where(
        near,
        first.probability * exp_excess(jnp.where(near, -ratio, 0.0)),
        math.times(first.probability, ratio - 1) + second.probability,
    )
    return jnp.where(first.absent, second.probability, jnp.where(second.absent, jnp.inf, term))


@dataclass(frozen=True)
class Divergence:
    """Outputs KL(teacher ‖ student) at `beta` 0, the reverse at 1, and Jensen-Shannon between."""

    beta: float

    name = "distillation"
    statistics = finds_classes = judges_targets = False

    def target_sums(self, measured: Measured) -> tuple[Array, Array]:
        return measured.figures["taught"], jnp.zeros_like(measured.figures["taught"])

    def single_fold(self) -> None:
        return None

    def _mixture(self, student: Distribution, teacher: Distribution, math: Math) -> Distribution:
        if self.beta in (0, 1):
            return teacher if self.beta else student
        student, teacher = (x._replace(log=math.exponent(x.log)) for x in (student, teacher))
        # Measured from the likelier of the two, the mixture can neither overflow nor vanish.
        teacher_leads = student.absent | (~teacher.absent & (teacher.log > student.log))
        top = jnp.where(teacher_leads, teacher.log, student.log)
        behind = jnp.where(teacher_leads, student.log, teacher.log) - top
        other = math.exp(jnp.where(student.absent | teacher.absent, -jnp.inf, behind))
        share = jnp.where(teacher_leads, (1 - self.beta) * (other - 1), self.beta * (other - 1))
        probability = self.beta * teacher.probability + (1 - self.beta) * student.probability
        return Distribution(probability, top + math.log1p(share), student.absent & teacher.absent)

    def _terms(self, tile: Tile, _: None) -> Sums:
        student, teacher = _distribution(tile, "logits"), _distribution(tile, "teacher")
        mixture = self._mixture(student, teacher, tile.math)
        terms = {}
        if self.beta < 1:
            terms["of_teacher"] = _relative_entropy(teacher, mixture, tile.math)
        if self.beta > 0:
            terms["of_student"] = _relative_entropy(student, mixture, tile.math)
        return terms

    def _shares(self) -> dict[str, float]:
        if self.beta in (0, 1):
            return {"of_student" if self.beta else "of_teacher": 1.0}
        return {"of_teacher": self.beta, "of_student": 1 - self.beta}

    def measure(
        self, fold_classes: FoldClasses, row: Row, summary: Summary | None = None
    ) -> Measured:
        figures = {}
        for name in ("logits", "teacher"):
            side = fold_classes(normalizer_fold(None), _scaling(row, name), only=name)
            figures[f"{name}_shift"] = shift_of(side, Math())
            figures[f"{name}_log_total"] = elementary.log(settle(side.sums["rest"], side, 1.0))
        # The teacher came last. With no class it teaches nothing, like an all-zero target.
        taught = jnp.minimum(side.sums["rest"], 1.0)
        divergences = fold_classes(Fold("divergence", self._terms), row | figures)
        return Measured(divergences, figures | {"taught": taught})

    def _counted(self, measured: Measured, row: Row, value: Any) -> Array:
        return jnp.where((row["counted"] != 0) & (measured.figures["taught"] != 0), value, 0.0)

    def outputs(self, measured: Measured, row: Row) -> Row:
        loss = sum(share * measured.summary.sums[name] for name, share in self._shares().items())
        return {"loss": self._counted(measured, row, loss)}

    def coefficients(self, measured: Measured, row: Row, cotangents: Row, math: Math) -> Row:
        scale = self._counted(measured, row, cotangents["loss"])
        return measured.figures | measured.summary.sums | {"scale": scale}

    def gradient_bound(self, row: Row) -> Array:
        # No term of the relative entropy is negative, so p |log(p / m)| is at most their sum + 1.
        slope = 1 + 2 * row["of_student"] if self.beta else 1.0
        return tempered(jnp.abs(row["scale"]) * slope, row, Math())

    def _scaled_gradient(self, tile: Tile, name: str) -> Array:
        """The cotangent of one side's capped and tempered logits, in the rows that have a scale."""
        student, teacher = _distribution(tile, "logits"), _distribution(tile, "teacher")
        own, other = (student, teacher) if name == "logits" else (teacher, student)
        term = "of_student" if name == "logits" else "of_teacher"
        if term not in self._shares():
            return (own.probability - other.probability) * tile.row["scale"]
        excess = own.log - self._mixture(student, teacher, tile.math).log - tile.row[term]
        gradient = jnp.where(own.absent, 0.0, self._shares()[term] * own.probability * excess)
        return gradient * tile.row["scale"]

    def gradient(self, tile: Tile) -> Array:
        gradient = unscale(self._scaled_gradient(tile, "logits"), logits(tile), tile)
        return tile.math.flagged(tile, tile.row["scale"], gradient)

    def option_terms(self, tile: Tile) -> Sums:
        def of_side(name: str) -> Sums:
            gradient = jnp.where(tile.row["scale"] != 0, self._scaled_gradient(tile, name), 0.0)
            shift, row = tile.row[f"{name}_shift"], _scaling(tile.row, name)
            return scaling_terms(gradient, logits(tile, name), shift, row, tile.math)

        terms = of_side("logits")
        if "temperature" in terms:
            terms["temperature"] += of_side("teacher")["temperature"]
        return terms
