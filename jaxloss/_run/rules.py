"""The derivative rules of every loss, on logits or through the head."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._inputs.table import Per, described
from jaxloss._linear_map import (
    differentiated_as,
    is_zero,
    jvp_of_perturbed,
    linear_map,
    zero_tangents,
)
from jaxloss._run.backends import Dispatch
from jaxloss._run.weights import weigh
from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.product import product
from jaxloss_kernels.source import Arrays, Job, Names, Source
from jaxloss_kernels.tiles import Row

Outputs = tuple[Array, ...]


@dataclass(frozen=True)
class Pipeline:
    """An objective, where its logits come from, and what runs it."""

    objective: Objective
    source: Source
    dispatch: Dispatch

    def job(self, engine: Engine, arrays: Arrays, row: Row) -> Job:
        return Job(engine, self.objective, arrays, row)

    def plain_outputs(self, arrays: Arrays, row: Row) -> Outputs:
        """For the derivatives that have no hand-written rule."""
        measured = self.source.measure_plainly(self.job(self.dispatch.plain, arrays, row))
        return self.objective.outputs(measured, row)


def _perturbed(tangents: Arrays) -> Arrays:
    return {name: tangent for name, tangent in tangents.items() if not is_zero(tangent)}


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def row_outputs(pipeline: Pipeline, arrays: Arrays, row: Row) -> tuple[Outputs, Measured]:
    """The objective's outputs, and its measurements, which are not differentiable.

    The backward pass keeps the inputs and the measurements, and makes the logits' gradient anew.
    """
    measured = pipeline.dispatch(
        lambda *all: pipeline.source.measure(pipeline.job(*all)), arrays, row
    )
    return pipeline.objective.outputs(measured, row), measured


@partial(row_outputs.defjvp, symbolic_zeros=True)
def _row_outputs_jvp(pipeline: Pipeline, primals: Any, tangents: Any) -> Any:
    outputs, measured = row_outputs(pipeline, *primals)
    trained = {n: t for n, t in _perturbed(tangents[0]).items() if described(n).gradient == "rule"}
    wanted = frozenset(trained)

    def pushforward(kept: Any, tangents: Arrays) -> Outputs:
        arrays, row, _ = kept
        moving = {name: arrays[name] for name in tangents}
        return jax.jvp(lambda x: pipeline.plain_outputs(arrays | x, row), (moving,), (tangents,))[1]

    def pullback(engine: Engine, kept: Any, cotangents: Outputs) -> Arrays:
        arrays, row, measured = kept
        return pipeline.source.pullback(
            pipeline.job(engine, arrays, row), measured, cotangents, wanted
        )

    parts = []
    if trained:
        kept = (*primals, measured)
        parts += [
            linear_map(pushforward, partial(pipeline.dispatch, pullback), kept, trained, outputs)
        ]
    # Dense targets and numeric options are rarely learned, so JAX differentiates those itself.
    others = (tangents[0] | zero_tangents({name: primals[0][name] for name in wanted}), tangents[1])
    if any(map(_perturbed, others)):
        parts += [jvp_of_perturbed(jax.checkpoint(pipeline.plain_outputs), primals, others)[1]]
    tangent = jax.tree.map(jnp.add, *parts) if len(parts) == 2 else parts[0]
    return (outputs, measured), (tangent, zero_tangents(measured))


def _weighted(losses: Array, weights: Array, summed: bool) -> Array:
    weighted = weigh(losses, weights, weights == 0)
    return weighted.sum() if summed else weighted


def weighted_losses(
    pipeline: Pipeline, summed: bool, arrays: Arrays, row: Row, weights: Array
) -> tuple[Array, Measured]:
    """The weighted row losses, or their sum."""
    (losses,), measured = row_outputs(pipeline, arrays, row)
    return _weighted(losses, weights, summed), measured


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def eagerly_weighted_losses(
    pipeline: Pipeline, summed: bool, arrays: Arrays, row: Row, weights: Array
) -> tuple[Array, Measured]:
    """`weighted_losses`, whose gradients are made in the forward pass and scaled afterwards.

    That takes a cotangent that is one number for each gradient entry: the sum's, or a row's own
    when only the hidden states are trained.
    """
    return weighted_losses(pipeline, summed, arrays, row, weights)


@partial(eagerly_weighted_losses.defjvp, symbolic_zeros=True)
def _eagerly_weighted_losses_jvp(
    pipeline: Pipeline, summed: bool, primals: Any, tangents: Any
) -> Any:
    moving = _perturbed(tangents[0])
    wanted: Names = frozenset(moving)
    entries = [described(name) for name in wanted]
    possible = all(x.gradient == "rule" and (summed or x.per is Per.STATE) for x in entries)
    if not possible or _perturbed(tangents[1]) or not is_zero(tangents[2]):
        return jvp_of_perturbed(partial(weighted_losses, pipeline, summed), primals, tangents)

    def fused(engine: Engine, arrays: Arrays, row: Row, weights: Array) -> Any:
        job = pipeline.job(engine, arrays, row)
        measured, gradients = pipeline.source.measure_with_gradients(job, weights, wanted)
        (losses,) = pipeline.objective.outputs(measured, row)
        gradients = jax.tree.map(lambda gradient: gradient.astype(losses.dtype), gradients)
        return _weighted(losses, weights, summed), measured, gradients

    def apart(arrays: Arrays, row: Row, weights: Array) -> Any:
        def of_moving(x: Arrays) -> tuple[Array, Measured]:
            return weighted_losses(pipeline, summed, arrays | x, row, weights)

        value, pull, measured = jax.vjp(of_moving, {n: arrays[n] for n in wanted}, has_aux=True)
        (gradients,) = pull(jnp.ones_like(value))
        return value, measured, jax.tree.map(lambda g: g.astype(value.dtype), gradients)

    value, measured, gradients = differentiated_as(apart, partial(pipeline.dispatch, fused))(
        *primals
    )
    products = (
        product(gradients[name], tangent.astype(value.dtype)).sum(None if summed else -1)
        for name, tangent in moving.items()
    )
    tangent = pipeline.dispatch.shards.sum_over_classes(sum(products))
    return (value, measured), (tangent, zero_tangents(measured))


@jax.custom_jvp
def may_count(weights: Array) -> Array:
    """Which rows must be computed: those with a weight, or all if the weights are learned."""
    return weights != 0


@partial(may_count.defjvp, symbolic_zeros=True)
def _may_count_jvp(primals: Any, tangents: Any) -> Any:
    # Made from the weights, so that under vmap it is batched as the primal result is.
    everything = (primals[0] != 0) | True
    return everything, zero_tangents(everything)
