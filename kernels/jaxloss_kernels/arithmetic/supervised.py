"""A divergence from a teacher, plus the student's cross-entropy with its labels."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.arithmetic.divergence import Divergence
from jaxloss_kernels.arithmetic.objective import FoldClasses, Measured
from jaxloss_kernels.product import product
from jaxloss_kernels.tiles import Math, Row, Summary, Sums, Tile


def _untempered(row: Row) -> Row:
    return {name: x for name, x in row.items() if name != "temperature"}


def _of_labels(measured: Measured, row: Row) -> Row:
    """The row as the cross-entropy sees it. One that the teacher drops is dropped there too."""
    return _untempered(row) | {
        "counted": jnp.where(measured.figures["taught"] != 0, row["counted"], 0)
    }


def _of_teacher(measured: Measured) -> Measured:
    return Measured(Summary(None, measured.figures), measured.figures)


@dataclass(frozen=True)
class Supervised:
    """The summary is the cross-entropy's. All that the divergence measures is among the figures."""

    divergence: Divergence
    statistics: bool

    name = "distillation"
    judges_targets = False

    @property
    def _labels(self) -> CrossEntropy:
        return CrossEntropy(statistics=self.statistics)

    @property
    def finds_classes(self) -> bool:
        return self.statistics

    def target_sums(self, measured: Measured) -> tuple[Array, Array]:
        return self.divergence.target_sums(measured)

    def single_fold(self) -> None:
        return None

    def measure(
        self, fold_classes: FoldClasses, row: Row, summary: Summary | None = None
    ) -> Measured:
        taught = self.divergence.measure(fold_classes, row)
        own = self._labels.measure(partial(fold_classes, only="logits"), _untempered(row))
        return Measured(own.summary, own.figures | taught.figures | taught.summary.sums)

    def outputs(self, measured: Measured, row: Row) -> Row:
        outputs = self._labels.outputs(measured, _of_labels(measured, row))
        divergence = self.divergence.outputs(_of_teacher(measured), row)["loss"]
        return outputs | {
            "loss": divergence + product(row.get("label_weight", 1.0), outputs["loss"])
        }

    def coefficients(self, measured: Measured, row: Row, cotangents: Row, math: Math) -> Row:
        of_loss = cotangents.get("loss", jnp.zeros_like(measured.figures["taught"]))
        weighted = cotangents | {"loss": of_loss * row.get("label_weight", 1.0)}
        return self.divergence.coefficients(
            _of_teacher(measured), row, {"loss": of_loss}, math
        ) | self._labels.coefficients(measured, _of_labels(measured, row), weighted, math)

    def gradient_bound(self, row: Row) -> Array:
        return self.divergence.gradient_bound(row) + self._labels.gradient_bound(_untempered(row))

    def gradient(self, tile: Tile) -> Array:
        of_labels = self._labels.gradient(tile._replace(row=_untempered(tile.row)))
        return self.divergence.gradient(tile) + of_labels

    def option_terms(self, tile: Tile) -> Sums:
        of_labels = self._labels.option_terms(tile._replace(row=_untempered(tile.row)))
        terms = self.divergence.option_terms(tile)
        return terms | {name: terms[name] + x for name, x in of_labels.items()}
