"""Softmax and log-softmax, and their pullbacks, as fold-then-write passes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxloss_kernels.arithmetic.normalizer import (
    SERIES_RADIUS,
    exp_excess,
    is_present,
    logits,
    normalizer_fold,
    shift_of,
    total_beyond_one,
    widened,
)
from jaxloss_kernels.tiles import Fold, Math, Prepare, Row, Shortcut, Summary, Sums, Tile, Write


def normalizer(summary: Summary, row: Row, math: Math) -> Row:
    """What `normalized` needs to know of a row."""
    if "ties" in summary.sums:
        return {
            "shift": shift_of(summary, math),
            "log_total": math.log1p(total_beyond_one(summary)),
        }
    # The sum is at least 1, which absorbs the addend, unless the row has no class.
    return {"shift": shift_of(summary, math), "share": 1 / (summary.sums["rest"] + 1e-30)}


def normalized(tile: Tile) -> Array:
    """Probabilities or their logarithms, whichever `tile.row` was prepared for.

    With no normalizer in the row, the tile holds them already.
    """
    if "shift" not in tile.row:
        return widened(tile, "logits")
    gap = logits(tile) - tile.row["shift"]
    if "share" in tile.row:
        return tile.math.exp(gap) * tile.row["share"]
    return gap - tile.row["log_total"]


def _quotient(tile: Tile, summary: Summary) -> Array:
    return tile.math.exp(logits(tile) - shift_of(summary, tile.math)) / summary.sums["rest"]


def _chained(tile: Tile, shift: Array, total: Callable[[Array], Array]) -> Sums:
    """The maxima share the one term that is kept out of the sum."""
    gap = logits(tile) - tile.math.finite(shift)
    leads = tile.math.at_least(gap, 0)
    rest = total(tile.math.exp(gap) - leads * (1 / jnp.maximum(total(leads), 1)))
    return {"rest": rest, "ties": jnp.ones_like(rest)}


def forward(logarithmic: bool, dtype: DTypeLike) -> tuple[Fold, Prepare, Write]:
    """Reads `logits` and `where`."""
    fold = (
        normalizer_fold("maximum")._replace(chained=_chained)
        if logarithmic
        else normalizer_fold(None)
    )
    write = Write(normalized, dtype, "logits", None if logarithmic else _quotient)
    return fold, normalizer, write


def _scaled(probability: Array, cotangent: Array) -> Array:
    """Their product, which is 0 in a row of NaN that the caller has masked."""
    return jnp.where(cotangent == 0, 0.0, probability * cotangent)


def backward(logarithmic: bool, dtype: DTypeLike) -> tuple[Fold, Prepare, Write]:
    """Reads `cotangent`, and as `logits` either the forward pass's output or its input."""

    def cotangent(tile: Tile, output: Array) -> Array:
        # An absent class's cotangent is often NaN or infinite, as under log(p) or p * log(p).
        absent = output == (-jnp.inf if logarithmic else 0.0)
        return jnp.where(absent, 0.0, widened(tile, "cotangent"))

    def terms(tile: Tile, _: None) -> Sums:
        output = normalized(tile)
        incoming = cotangent(tile, output)
        return {"pull": incoming if logarithmic else _scaled(output, incoming)}

    def unguarded_terms(tile: Tile, _: None) -> Sums:
        output = normalized(tile)
        share = is_present(output, tile.math) if logarithmic else output
        return {"pull": widened(tile, "cotangent") * share}

    def unguarded_gradient(tile: Tile, sums: Sums) -> Array:
        # Halving is exact, and keeps an absent class's huge cotangent from overflowing.
        return (2 * normalized(tile)) * (0.5 * widened(tile, "cotangent") - 0.5 * sums["pull"])

    shortcut = Shortcut(
        unguarded_terms,
        lambda summary, _: jnp.isfinite(summary.sums["pull"]),
        values=None if logarithmic else unguarded_gradient,
    )

    def prepare(summary: Summary, row: Row, math: Math) -> Row:
        return {**row, **summary.sums}

    def gradient(tile: Tile) -> Array:
        output, pull = normalized(tile), tile.row["pull"]
        incoming = cotangent(tile, output)
        if not logarithmic:
            return _scaled(output, incoming - pull)
        # For a probability near 1, subtracting 1 first leaves the small difference intact.
        near = jnp.maximum(output, -SERIES_RADIUS)
        near_one = (incoming - pull) - pull * (near + exp_excess(near))
        elsewhere = incoming - _scaled(tile.math.exp(output), pull)
        return jnp.where(output > -SERIES_RADIUS, near_one, elsewhere)

    return Fold("pullback", terms, shortcut=shortcut), prepare, Write(gradient, dtype)
