"""The XLA back end in a form that JAX can differentiate to any order.

Masks, dropped rows and probabilities of 0 meet infinite or overflowing slopes. Each is cut off by a
select, which passes on neither tangent nor cotangent, or goes through `product`.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.columns import marked
from jaxloss_kernels.operands import Wide, logits_of, operands_of, presence
from jaxloss_kernels.product import product
from jaxloss_kernels.rounding import with_slope_one
from jaxloss_kernels.tiles import Fold, Math, Operands, Row, Summary, Sums
from jaxloss_kernels.xla import XlaBackend, selected, whole_tile

# Beyond these, exp is 0 and tanh is 1 in float64 too.
_VANISHED, _SATURATED = -1000.0, 40.0


def _underflows(x: Array) -> Array:
    return x < math.log(jnp.finfo(x.dtype).tiny)


def _exponent(x: Array) -> Array:
    return jnp.where(_underflows(x), _VANISHED, x)


DIFFERENTIABLE = Math(
    exp=lambda x: jnp.where(_underflows(x), 0, jnp.exp(_exponent(x))),
    tanh=lambda x: jnp.tanh(jnp.where(abs(x) > _SATURATED, lax.stop_gradient(x), x)),
    # A maximum would halve the slope at the lowest finite number.
    finite=with_slope_one(Math().finite),
    exponent=_exponent,
    at_peak=jnp.multiply,
    times=product,
    product=product,
)


@dataclass(frozen=True)
class DifferentiableBackend(XlaBackend):
    """Takes operands that are `cleaned`."""

    math: Math = DIFFERENTIABLE

    def pick(self, fold: Fold, operands: Operands) -> Sums:
        """With a select, since `checkify` fails on the scatter that a gather transposes to."""
        return selected(fold, self.tile(operands, self.math))

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        if (peak := fold.peak) is not None:
            # The shift of a row with no class must not follow its absent label.
            fold = fold._replace(peak=lambda tile: _fixed_where(peak(tile) == -jnp.inf, peak(tile)))
        return super().fold(fold, operands)


def _fixed_where(condition: Array, x: Array) -> Array:
    return jnp.where(condition, lax.stop_gradient(x), x)


def cleaned(given: Wide, row: Row) -> tuple[Wide, Row]:
    """With zeros for what must not leak, and no mask and no slope at absent classes.

    A counted row that holds NaN or +inf is spoiled through its weight instead.
    """
    operands = operands_of(given, row)
    tile = whole_tile(operands, Math())
    counted, present = tile.row["counted"] != 0, presence(tile)
    is_label = (
        marked(row["listed"], given["logits"].shape[-1]) if "listed" in row else tile.is_label
    )
    wide = {
        name: jnp.where(counted & (x < jnp.inf), x, 0)
        for name, x in operands.wide.items()
        if name != "where"
    }
    # A target on an absent class keeps its gradient, so masks are added.
    untargeted = wide["targets"] == 0 if "targets" in wide else jnp.logical_not(is_label)
    for name in logits_of(operands):
        x = wide[name] if present is None else wide[name] + jnp.where(present, 0.0, -jnp.inf)
        wide[name] = _fixed_where((x == -jnp.inf) & untargeted, x)
    if "targets" in wide:
        wide["targets"] = _fixed_where((wide["logits"] == -jnp.inf) & untargeted, wide["targets"])
    return wide, {name: x for name, x in row.items() if name != "num_classes"}
