"""How much each row counts, which rows are invalid, and the reduction over rows."""

from functools import reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxloss._inputs.arguments import Reduction
from jaxloss._inputs.checks import is_floating
from jaxloss._inputs.table import IGNORED, INVALID, Inputs, described
from jaxloss._layout.shards import Shards
from jaxloss_kernels.operands import LABELS
from jaxloss_kernels.product import product, spoiled


class RowWeights(NamedTuple):
    """All have the rows' shape."""

    given: Array  # the caller's `weights`, or ones
    weight: Array  # with the class weights, and 0 where ignored
    real: Array  # whether the row has a valid target
    invalid: Array  # whether it must be NaN if it counts
    mislabelled: Array  # whether its target is the reason
    dropped: Array

    @property
    def scale(self) -> Array:
        """The loss's multiplier. As NaN, it takes the row's gradient with it."""
        return spoiled(self.invalid & (self.weight != 0), self.weight)

    def with_targets(self, sums: tuple[Array, Array] | None) -> Self:
        """Takes in the sums of dense targets and of their negative parts."""
        if sums is None:
            return self
        mass, negative = lax.stop_gradient(sums)
        empty = (mass == 0) & (negative == 0)
        real = (mass > 0) & (negative == 0)
        mislabelled = (self.mislabelled | ~real) & ~empty
        invalid = (self.invalid | (negative < 0)) & ~empty
        return self._replace(
            real=self.real & real,
            invalid=invalid,
            mislabelled=mislabelled,
            dropped=self.dropped | empty,
        )


class Weighing(NamedTuple):
    """How one device weighs and reduces its rows."""

    inputs: Inputs
    shards: Shards
    reduction: Reduction

    @property
    def may_be_learned(self) -> bool:
        names = self.inputs.keys() & {"weights", "class_weights"}
        return any(is_floating(self.inputs[name]) for name in names)

    def row_weights(self, logits: tuple[int, ...], dtype: DTypeLike) -> RowWeights:
        """`logits` is their shape on this device."""
        (*rows, width), inputs, shards = logits, self.inputs, self.shards
        given = inputs["weights"].astype(dtype) if "weights" in inputs else jnp.ones(rows, dtype)
        columns = width * shards.class_shards
        faults = [~valid.holds(x) for name, x in inputs.items() if (valid := described(name).valid)]
        limit = jnp.int32(inputs.get("num_classes", columns))
        if "num_classes" in inputs:
            faults.append((limit <= 0) | (limit > columns))

        limit = jnp.minimum(limit, columns)
        if "exclude" in inputs:
            faults.append((inputs["exclude"] >= limit).any(-1))

        weight, real, mislabelled, factors = (
            given,
            jnp.ones(rows, bool),
            jnp.zeros(rows, bool),
            [given],
        )
        if inputs.keys() & LABELS:
            label = inputs["label"] if "label" in inputs else _least_valid(inputs["listed"])
            real = (label >= 0) & (label < limit)
            weight = jnp.where(label == IGNORED, 0.0, given)
            mislabelled = ~real & (label != IGNORED)
        if "class_weights" in inputs:
            class_weights = inputs["class_weights"].astype(dtype)
            if "label" in inputs:
                factor = signed = jnp.where(real, pick_column(class_weights, label, shards), 1.0)
            else:
                factor, signed = _target_class_weights(inputs["targets"], class_weights, shards)
            weight = _times(weight, factor)
            factors.append(signed)
        if self.reduction == "mean" and "denominator" not in inputs:
            faults += [factor < 0 for factor in factors]
        invalid = reduce(jnp.logical_or, faults, ~real)
        return RowWeights(given, weight, real, invalid, mislabelled, weight == 0)

    def divisor(self, weight: Array) -> Array:
        """What a mean divides by. `weight` is 0 in dropped rows."""
        if "denominator" in self.inputs:
            return self.inputs["denominator"].astype(weight.dtype)
        return self.shards.sum_over_batch(weight.sum())

    def of_losses(self, losses: Array, weights: RowWeights) -> Array:
        return self.reduced(weigh(losses, weights.scale, weights.dropped), losses, weights)

    def reduced(self, weighted: Array, losses: Array, weights: RowWeights) -> Array:
        """`weighted` is the weighted row losses, or already their sum."""
        if self.reduction == "none":
            return weighted
        total = self.shards.sum_over_batch(weighted.sum())
        if self.reduction == "sum":
            return total
        left_out = weights.dropped
        if self.may_be_learned:
            # A weight of 0 has a gradient, unless its row has no finite loss.
            left_out &= ~(weights.real & jnp.isfinite(losses))
        return divided(total, self.divisor(jnp.where(left_out, 0.0, weights.weight)))


def _least_valid(listed: Array) -> Array:
    """One label that is invalid if any of a row's is, and ignored if all are."""
    return jnp.where((listed == INVALID).any(-1), INVALID, listed.max(-1))


def weigh(losses: Array, weights: Array, dropped: Array) -> Array:
    """`weights * losses`, exactly 0 in dropped rows whatever they hold."""
    # A NaN loss poisons its weight, and with that the row's derivatives of every order.
    weights = spoiled(jnp.isnan(losses) & ~dropped, weights)
    return product(weights, jnp.where(dropped & ~jnp.isfinite(losses), 0.0, losses))


def divided(total: Array, by: Array) -> Array:
    """0 where `by` is 0, with a gradient of 0."""
    return jnp.where(by == 0, 0.0, product(total, 1 / jnp.where(by == 0, 1.0, by)))


def pick_column(values: Array, label: Array, shards: Shards) -> Array:
    """Each row's entry at its label, or 0 if that is out of range. `values` may lack row axes."""
    width = values.shape[-1]
    local = label - shards.first_column(width)
    column = jnp.clip(local, 0, width - 1)
    values = values.reshape((1,) * (label.ndim + 1 - values.ndim) + values.shape)
    picked = jnp.take_along_axis(values, column[..., None], -1, mode="promise_in_bounds")[..., 0]
    return shards.sum_over_classes(jnp.where(local == column, picked, 0))


def _times(share: Array, class_weight: Array) -> Array:
    """An unseen class often has an infinite weight, which must not reach other rows."""
    return product(share, jnp.where((share == 0) & ~jnp.isfinite(class_weight), 0, class_weight))


def _target_class_weights(
    targets: Array, class_weights: Array, shards: Shards
) -> tuple[Array, Array]:
    """Their average under each row's target, and the part of it that negative ones make up."""
    targets = jnp.where(jnp.isfinite(targets), targets, 0).astype(class_weights.dtype)
    terms = _times(targets, lax.broadcast_to_rank(class_weights, targets.ndim))
    weighted, negative, mass = shards.row_sums(terms, jnp.minimum(terms, 0), jnp.abs(targets))
    return jnp.where(mass == 0, 1.0, divided(weighted, mass)), negative
