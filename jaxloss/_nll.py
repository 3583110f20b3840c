"""The negative log-likelihood of log-probabilities that the caller has already made."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxloss import _arguments as check
from jaxloss import _labels
from jaxloss._arguments import Inputs
from jaxloss._axes import class_width, classes_last, row_shape
from jaxloss._cross_entropy import either_labels
from jaxloss._distribute import distribute
from jaxloss._labels import Reduction
from jaxloss._layout import MeshLayout, total_classes
from jaxloss._rules import weigh
from jaxloss._shards import Shards
from jaxloss._stored import rounded
from jaxloss._weights import divisor_weight, pick_column, reduced, row_weights, with_targets
from jaxloss_kernels.product import nan_where, product
from jaxloss_kernels.tiles import accumulator_type


def nll_loss(
    log_probs: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: ArrayLike | None = -100,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    layout: MeshLayout | None = None,
) -> Array:
    """`-sum(target * log_probs)` of each row, weighted and reduced. Nothing is normalised.

    >>> print(jaxloss.nll_loss(jnp.array([[-0.5, -1.0], [-2.0, -0.25]]), jnp.array([0, 1])))
    0.375

    The other arguments are those of `cross_entropy`.
    """
    log_probs = check.floating("log_probs", log_probs)
    axes = check.class_axes(axis, "log_probs", log_probs.shape)
    rows, width = row_shape(log_probs.shape, axes), class_width(log_probs.shape, axes)
    classes = total_classes(width, layout)
    inputs = _labels.weighting(rows, width, weights, class_weights, reduction, denominator)
    inputs |= either_labels(labels, "log_probs", log_probs, axes, classes, ignore_index, inputs)
    return _run(axes, reduction, layout, inputs | {"logits": log_probs})


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(axes: tuple[int, ...], reduction: str, layout: MeshLayout | None, inputs: Inputs) -> Array:
    inputs = classes_last(jax.tree.map(rounded, inputs), axes)
    return distribute(partial(_on_device, reduction), inputs, layout)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_label(shards: Shards, log_probs: Array, label: Array, invalid: Array) -> Array:
    return pick_column(log_probs, label, shards)


@_at_label.defjvp
def _at_label_jvp(shards: Shards, primals: Any, tangents: Any) -> tuple[Array, Array]:
    log_probs, label, invalid = primals
    width = log_probs.shape[-1]
    column = lax.broadcasted_iota(jnp.int32, (1,) * label.ndim + (width,), label.ndim)
    # An invalid label picks no column, so its NaN reaches the gradient through all of them.
    picked = (column + shards.first_column(width) == label[..., None]) | invalid[..., None]
    tangent = jnp.where(picked, tangents[0], 0).sum(-1)
    return _at_label(shards, *primals), shards.sum_over_classes(tangent)


def _on_device(reduction: str, shards: Shards, inputs: Inputs) -> Array:
    log_probs = inputs["logits"]
    dtype = accumulator_type(
        log_probs.dtype, inputs["targets" if "targets" in inputs else "logits"].dtype
    )
    weights = row_weights(
        inputs, shards, log_probs.shape[:-1], log_probs.shape[-1], dtype, reduction
    )
    if "label" in inputs:
        likelihood = _at_label(shards, log_probs, inputs["label"], jnp.isnan(weights.scale))
        likelihood = likelihood.astype(dtype)
        dropped = weights.weight == 0
    else:
        targets = inputs["targets"].astype(dtype)
        # Neither 0 * -inf nor a dropped row's NaN may reach the sum or its gradients.
        targets = jnp.where((weights.weight == 0)[..., None] & ~jnp.isfinite(targets), 0, targets)
        scores = jnp.where((targets == 0) & (log_probs == -jnp.inf), 0, log_probs.astype(dtype))
        terms = product(targets, scores), targets, jnp.minimum(targets, 0)
        parts = jnp.stack([x.sum(-1) for x in terms])
        likelihood, mass, negative = shards.sum_over_classes(parts)
        weights, dropped = with_targets(weights, mass, negative)
    losses = nan_where(likelihood == jnp.inf, 0 - likelihood)
    weight = divisor_weight(weights, losses, dropped)
    return reduced(weigh(losses, weights.scale, dropped), weight, inputs, shards, reduction)
