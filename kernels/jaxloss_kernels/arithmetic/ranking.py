"""Statistics that need a row's merged maximum or label, and so take a pass of their own."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.arithmetic.normalizer import (
    exponential_terms,
    gap,
    logits,
    shift_of,
    total_beyond_one,
    widened,
)
from jaxloss_kernels.arithmetic.objective import FoldClasses
from jaxloss_kernels.differentiable import DIFFERENTIABLE
from jaxloss_kernels.tiles import Fold, Math, Row, Sums, Tile

MOST_RANKED_CLASSES = 2**24
"""Columns are counted in floating point, where float32 is exact up to here."""

UNRANKED = 2**31 - 1
"""The rank in a row that holds NaN or an invalid label, which must not score as correct."""


def label_logit(tile: Tile) -> Sums:
    """A fold's `at_label`."""
    return {"label_logit": logits(tile)}


def _no_terms(tile: Tile, shift: Array | None) -> Sums:
    return {}


def _first_maximum_key(tile: Tile, x: Array) -> Array:
    """Peaks at the first class that reaches `row["top"]`, where it is minus that class's index."""
    column = tile.column.astype(x.dtype) + tile.row["first_column"].astype(x.dtype)
    beyond_all = tile.math.constant(-float(MOST_RANKED_CLASSES))
    return tile.math.greater(tile.row["top"], x) * beyond_all - column


def _index_of(key: Array | None) -> Array:
    assert key is not None
    return jnp.where(key > -MOST_RANKED_CLASSES, -key, 0).astype(jnp.int32)


def prediction_and_entropy(fold_classes: FoldClasses, row: Row) -> Row:
    """Both need the row's maximum, which the loss may have done without."""
    shift = shift_of(
        fold_classes(Fold("maximum", _no_terms, logits), row, only="logits"), DIFFERENTIABLE
    )

    def terms(tile: Tile, _: Array) -> Sums:
        x, top = logits(tile), tile.row["top"]
        distance = gap(x, top, tile.row, tile.math)
        exponential = tile.math.exp(distance)
        moment = exponential * tile.math.exponent(distance)
        return {"moment": moment, **exponential_terms(tile, x, top, exponential, "maximum")}

    fold = Fold("entropy", terms, lambda tile: _first_maximum_key(tile, logits(tile)))
    key, sums = summary = fold_classes(fold, {**row, "top": shift}, only="logits")
    beyond = total_beyond_one(summary)
    mean_gap = sums["moment"] / (1 + beyond)
    return {"prediction": _index_of(key), "top": shift, "beyond": beyond, "mean_gap": mean_gap}


def rank(fold_classes: FoldClasses, row: Row, label_logit: Array) -> Array:
    """How many classes come before the label, with ties going to the lower index."""

    def terms(tile: Tile, _: None) -> Sums:
        math, x, mark = tile.math, tile.math.finite(logits(tile)), tile.row["mark"]
        earlier = math.greater(tile.row["label"].astype(x.dtype), tile.column.astype(x.dtype))
        ahead = jnp.maximum(math.greater(x, mark), math.at_least(x, mark) * earlier)
        return {"rank": ahead}

    summary = fold_classes(
        Fold("rank", terms), {**row, "mark": Math().finite(label_logit)}, only="logits"
    )
    return summary.sums["rank"].astype(jnp.int32)


def label_of_targets(fold_classes: FoldClasses, row: Row) -> Row:
    """The dense targets' first maximum, counted over all shards, and its logit."""
    targets = partial(widened, name="targets")
    top = shift_of(fold_classes(Fold("top_target", _no_terms, targets), row), Math())
    first = Fold("label", _no_terms, lambda tile: _first_maximum_key(tile, targets(tile)))
    label = _index_of(fold_classes(first, {**row, "top": top}).shift)
    row = {**row, "label": label - row["first_column"]}
    picked = fold_classes(Fold("label_logit", _no_terms, at_label=label_logit), row, only="logits")
    return picked.sums | {"label": label}
