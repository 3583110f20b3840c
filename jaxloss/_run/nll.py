"""The negative log-likelihood on one device, which needs no pass of a back end."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._inputs.arguments import Reduction
from jaxloss._inputs.table import Inputs, Per, read_by
from jaxloss._layout.shards import Shards
from jaxloss._run.call import Call
from jaxloss._run.weights import Weighing, pick_column
from jaxloss_kernels.product import nan_where, product
from jaxloss_kernels.tiles import accumulator_type


@dataclass(frozen=True)
class NllCall(Call):
    reduction: Reduction

    @property
    def results(self) -> Per:
        return Per.ROW if self.reduction == "none" else Per.CALL

    def on_device(self, shards: Shards, inputs: Inputs) -> Array:
        log_probs, weighing = inputs["log_probs"], Weighing(inputs, shards, self.reduction)
        dtype = accumulator_type(*(x.dtype for x in read_by("source", inputs).values()))
        weights = weighing.row_weights(log_probs.shape, dtype)
        if "label" in inputs:
            likelihood = _at_label(shards, log_probs, inputs["label"], jnp.isnan(weights.scale))
            likelihood = likelihood.astype(dtype)
        else:
            targets = inputs["targets"].astype(dtype)
            # Neither 0 * -inf nor a dropped row's NaN may reach the sum or its gradients.
            targets = jnp.where(weights.dropped[..., None] & ~jnp.isfinite(targets), 0, targets)
            scores = jnp.where((targets == 0) & (log_probs == -jnp.inf), 0, log_probs.astype(dtype))
            terms = product(targets, scores), targets, jnp.minimum(targets, 0)
            likelihood, mass, negative = shards.row_sums(*terms)
            weights = weights.with_targets((mass, negative))
        return weighing.of_losses(nan_where(likelihood == jnp.inf, 0 - likelihood), weights)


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
