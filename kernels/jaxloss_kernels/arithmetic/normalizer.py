"""From stored logits to the softmax's normalizer.

The shift is one of the row's raw logits, normally the largest, so comparisons with it are exact.
The cap and the temperature act on the distance from it, so a common offset costs no accuracy.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.operands import presence
from jaxloss_kernels.product import nan_where
from jaxloss_kernels.tiles import Fold, Math, Row, Summary, Sums, Tile, accumulator_type

Lead = Literal["label", "maximum"] | None
"""The term kept out of the sum of exponentials, so that a sum of 1 + 4e-9 survives."""

SERIES_RADIUS = 1 / 8


def widened(tile: Tile, name: str) -> Array:
    """A wide operand in the type of the statistics."""
    return tile.wide[name].astype(accumulator_type(tile.wide["logits"].dtype))


def logits(tile: Tile, name: str = "logits") -> Array:
    """Raw logits, with -inf for every absent class."""
    present = presence(tile)
    values = widened(tile, name)
    return values if present is None else jnp.where(present, values, -jnp.inf)


def is_present(x: Array, math: Math) -> Array:
    """1.0 for a logit that takes part, 0.0 for an absent one."""
    return math.at_least(x, math.constant(jnp.finfo(x.dtype).min))


def capped_gap(x: Array, shift: Array, row: Row, math: Math) -> Array:
    """How far `x` lies from a finite `shift`, once both are capped."""
    if "softcap" not in row:
        return x - shift

    def capped(x: Array) -> Array:
        distance = _saturation(x, row, math) - _saturation(shift, row, math)
        # The two tanh may be compiled differently, yet the shift's own gap must be 0.
        distance -= math.at_least(0 * shift, jnp.abs(x - shift)) * math.stop_gradient(distance)
        return distance * row["softcap"]

    return math.map_finite(capped, x)


def _saturation(x: Array, row: Row, math: Math) -> Array:
    return math.tanh(math.times(x, 1 / row["softcap"]))


def tempered(x: Array, row: Row, math: Math) -> Array:
    return math.times(x, 1 / row["temperature"]) if "temperature" in row else x


def gap(x: Array, shift: Array, row: Row, math: Math) -> Array:
    """How far `x` lies from a finite `shift`, once both are capped and tempered."""
    return tempered(capped_gap(x, shift, row, math), row, math)


def scaled_logit(x: Array, row: Row, math: Math) -> Array:
    """A finite raw logit, capped and tempered."""
    capped = row["softcap"] * _saturation(x, row, math) if "softcap" in row else x
    return tempered(capped, row, math)


def _cap_slope(x: Array, row: Row, math: Math) -> Array:
    # 1 - tanh**2 would round to 0 long before the true slope does.
    decay = math.exp(jnp.where(x == -jnp.inf, 0.0, jnp.abs(x)) * (-2 / row["softcap"]))
    return 4 * decay / ((1 + decay) * (1 + decay))


def unscale(gradient: Array, x: Array, tile: Tile) -> Array:
    """Carries a gradient back through the temperature and the cap to the raw logits `x`."""
    if "softcap" in tile.row:
        gradient *= _cap_slope(x, tile.row, tile.math)
    return gradient * (1 / tile.row["temperature"]) if "temperature" in tile.row else gradient


def scaling_terms(gradient: Array, x: Array, shift: Array, row: Row, math: Math) -> Sums:
    """Carries the gradient of the scaled gaps from `shift` to the temperature and the cap."""
    terms, takes_part = {}, (gradient != 0) & (x != -jnp.inf)
    x = jnp.where(takes_part, x, 0.0)
    if "temperature" in row:
        distance = math.finite(capped_gap(x, shift, row, math))
        terms["temperature"] = -tempered(tempered(gradient * distance, row, math), row, math)
    if "softcap" in row:
        slope = _saturation(x, row, math) - x * _cap_slope(x, row, math) * (1 / row["softcap"])
        terms["softcap"] = tempered(gradient * slope, row, math)
    # With a select last, XLA's CPU compiler stores each term and none of its parts.
    return {name: jnp.where(takes_part, term, 0.0) for name, term in terms.items()}


def exp_excess(x: Array) -> Array:
    """`exp(x) - 1 - x` to full relative accuracy, for `|x| <= SERIES_RADIUS`."""
    last_power = 11 if x.dtype == jnp.float64 else 6
    series = 1 + x * (1 / last_power)
    for power in range(last_power - 1, 2, -1):
        series = 1 + series * x * (1 / power)
    return series * x * x * 0.5


def exponential_terms(tile: Tile, x: Array, shift: Array, exponential: Array, lead: Lead) -> Sums:
    """`rest` sums the exponentials but for the leading ones, and `ties` counts the maxima."""
    if lead == "label":
        return {"rest": tile.math.off_label(tile, exponential)}
    if lead is None:
        return {"rest": exponential}
    return {
        "rest": exponential * tile.math.greater(shift, x),
        "ties": tile.math.at_peak(exponential, tile.math.at_least(x, shift)),
    }


def rescale_exponentials(summary: Summary, shift: Array, row: Row, math: Math) -> Sums:
    """Restates `rest` and `ties` for a new shift, and leaves other sums as they are."""
    assert summary.shift is not None
    old, new = math.finite(summary.shift), math.finite(shift)
    factor = math.exp(gap(old, new, row, math))
    sums = {**summary.sums, "rest": summary.sums["rest"] * factor}
    if "ties" in sums:
        ties = sums["ties"] * factor
        sums["rest"] += jnp.where(old < new, ties, 0.0)
        sums["ties"] = jnp.where(old < new, 0.0, ties)
    return sums


def normalizer_fold(lead: Lead) -> Fold:
    """The fold that gives a row's shift and its sum of exponentials."""

    def terms(tile: Tile, shift: Array) -> Sums:
        x, shift = logits(tile), tile.math.finite(shift)
        exponential = tile.math.exp(gap(x, shift, tile.row, tile.math))
        return exponential_terms(tile, x, shift, exponential, lead)

    return Fold("normalizer", terms, logits, rescale_exponentials)


def total_beyond_one(summary: Summary) -> Array:
    """The sum of exponentials less 1, or 0 for a row with no class."""
    beyond = summary.sums["rest"] + (summary.sums["ties"] - 1)
    return jnp.where(beyond < -0.5, 0.0, beyond)


def settle(value: Array, summary: Summary, empty: float) -> Array:
    """`value`, or `empty` for a row with no class, or NaN for one that holds +inf."""
    assert summary.shift is not None
    no_class = (summary.shift == -jnp.inf) & (value == value)
    return jnp.where(no_class, empty, nan_where(summary.shift == jnp.inf, value))


def shift_of(summary: Summary, math: Math) -> Array:
    """The finite shift that the summary's sums were taken with."""
    assert summary.shift is not None
    return math.finite(summary.shift)
