"""How much each row counts, which rows are invalid, and the reduction over rows."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxloss._arguments import OPTIONS, Inputs
from jaxloss._labels import IGNORED
from jaxloss._shards import Shards
from jaxloss_kernels.product import product, spoiled


class RowWeights(NamedTuple):
    """All have the rows' shape."""

    given: Array  # the caller's `weights`, or ones
    weight: Array  # with the class weights, and 0 where ignored
    real: Array  # whether the row has a valid target
    invalid: Array  # whether it must be NaN if it counts
    mislabelled: Array  # whether its target is the reason

    @property
    def scale(self) -> Array:
        """The loss's multiplier. As NaN, it takes the row's gradient with it."""
        return spoiled(self.invalid & (self.weight != 0), self.weight)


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
    sums = jnp.stack([x.sum(-1) for x in (terms, jnp.minimum(terms, 0), jnp.abs(targets))])
    weighted, negative, mass = shards.sum_over_classes(sums)
    return jnp.where(mass == 0, 1.0, divided(weighted, mass)), negative


def row_weights(
    inputs: Inputs,
    shards: Shards,
    rows: tuple[int, ...],
    width: int,
    dtype: DTypeLike,
    reduction: str,
) -> RowWeights:
    """`width` is the number of columns on this device."""
    given = inputs["weights"].astype(dtype) if "weights" in inputs else jnp.ones(rows, dtype)
    columns = width * shards.class_shards
    faults = [~OPTIONS[name][1](inputs[name]) for name in OPTIONS if name in inputs]
    limit = jnp.int32(inputs.get("num_classes", columns))
    if "num_classes" in inputs:
        faults.append((limit <= 0) | (limit > columns))

    weight, real, mislabelled, factors = given, jnp.ones(rows, bool), jnp.zeros(rows, bool), [given]
    if "label" in inputs:
        label = inputs["label"]
        real = (label >= 0) & (label < jnp.minimum(limit, columns))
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
    if reduction == "mean" and "denominator" not in inputs:
        faults += [factor < 0 for factor in factors]
    return RowWeights(given, weight, real, reduce(jnp.logical_or, faults, ~real), mislabelled)


def with_targets(weights: RowWeights, mass: Array, negative: Array) -> tuple[RowWeights, Array]:
    """Takes in the sums of dense targets and of their negative parts. Also says which rows drop."""
    mass, negative = lax.stop_gradient((mass, negative))
    empty = (mass == 0) & (negative == 0)
    real = (mass > 0) & (negative == 0)
    invalid = (weights.invalid | (negative < 0)) & ~empty
    weights = weights._replace(real=real, invalid=invalid, mislabelled=~real & ~empty)
    return weights, empty | (weights.weight == 0)


def divisor_weight(weights: RowWeights, losses: Array, dropped: Array) -> Array:
    """Each row's part in a mean's divisor. A dropped row with no finite loss gets no gradient."""
    return jnp.where(dropped & ~(weights.real & jnp.isfinite(losses)), 0.0, weights.weight)


def divisor(weight: Array, inputs: Inputs, shards: Shards) -> Array:
    """What a mean divides by. `weight` is 0 in dropped rows."""
    if "denominator" in inputs:
        return inputs["denominator"].astype(weight.dtype)
    return shards.sum_over_batch(weight.sum())


def divided(total: Array, by: Array) -> Array:
    """0 where `by` is 0, with a gradient of 0."""
    return jnp.where(by == 0, 0.0, product(total, 1 / jnp.where(by == 0, 1.0, by)))


def reduced(weighted: Array, weight: Array, inputs: Inputs, shards: Shards, how: str) -> Array:
    """`weighted` is the weighted row losses, or already their sum."""
    if how == "none":
        return weighted
    total = shards.sum_over_batch(weighted.sum())
    return total if how == "sum" else divided(total, divisor(weight, inputs, shards))
