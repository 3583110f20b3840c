"""The weighted losses and their sums, whose gradients can be made in the forward pass."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._inputs.table import described, is_parameter
from jaxloss._linear_map import (
    differentiated_as,
    is_zero,
    jvp_of_perturbed,
    linear_map,
    vjp_of_given,
    zero_tangents,
)
from jaxloss._run.folding import batched_by
from jaxloss._run.rules import Pipeline, for_backward, perturbed, row_outputs
from jaxloss._run.weights import weigh
from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.product import product, spoiled
from jaxloss_kernels.source import Arrays, Names
from jaxloss_kernels.tiles import Row

Point = tuple[Arrays, Row, Array]
"""The source's arrays, the row and the weights."""
Scores = tuple[Array, Row, Measured]
"""The weighted losses or their sums, the objective's outputs, and its measurements."""


@dataclass(frozen=True)
class Weighted:
    pipeline: Pipeline
    sums: tuple[int, ...] | None  # their shape: (), or that of `vmap`s; None if nothing is summed
    eager: bool  # whether gradients are made in the forward pass where that is possible

    def __call__(self, *point: Any) -> Scores:
        function = partial(_eagerly if self.eager else _lazily, self)
        return (
            batched_by(self._folded, function, *point)
            if self.pipeline.source.tiled
            else function(*point)
        )

    def total(self, losses: Array, weights: Array) -> Array:
        return self.summed(weigh(losses, weights, weights == 0))

    def summed(self, weighted: Array) -> Array:
        if self.sums is None:
            return weighted
        if self.sums and weighted.ndim == 1:
            weighted = weighted.reshape(*self.sums, weighted.size // max(math.prod(self.sums), 1))
        return weighted.sum(range(len(self.sums), weighted.ndim))

    def _folded(self, size: int, mapped: Any, point: Point) -> Scores | None:
        """With the mapped axis among the rows, if the head and the scalar options are shared."""
        is_mapped = mapped[0] | mapped[1]
        scalars = {name for name, x in point[1].items() if x.ndim == is_mapped[name]}
        shared = scalars | {*filter(is_parameter, point[0])}
        if not is_mapped["hidden"] or any(is_mapped[name] for name in shared):
            return None
        dispatch = self.pipeline.dispatch
        *rows, classes = dispatch.logits.shape
        # Merging axes that the compiler has split would gather them.
        folded = (size, *rows) if dispatch.shards.automatic else (size * rows[0],)

        def fold(x: Array, is_mapped: bool) -> Array:
            x = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(*folded, *x.shape[1 + len(rows) :])

        arrays, row = (
            {n: x if n in shared else fold(x, is_mapped[n]) for n, x in each.items()}
            for each in point[:2]
        )
        logits = jax.ShapeDtypeStruct((*folded, classes), dispatch.logits.dtype)
        pipeline = replace(self.pipeline, dispatch=replace(dispatch, logits=logits))
        sums = None if self.sums is None else (size, *self.sums)
        total, *rest = Weighted(pipeline, sums, self.eager)(arrays, row, fold(point[2], mapped[2]))
        outputs, measured = jax.tree.map(lambda x: x.reshape(size, *rows), rest)
        return total if sums else total.reshape(size, *rows), outputs, measured


def _lazily(how: Weighted, arrays: Arrays, row: Row, weights: Array) -> Scores:
    outputs, measured, _ = row_outputs(how.pipeline, frozenset(), arrays, row, None)
    return how.total(outputs["loss"], weights), outputs, measured


_eagerly = jax.custom_jvp(_lazily, nondiff_argnums=(0,))


@partial(_eagerly.defjvp, symbolic_zeros=True)
def _eagerly_jvp(how: Weighted, primals: Point, tangents: Any) -> Any:
    """Makes the gradients for a cotangent of 1. JAX drops them if the backward pass has no use."""
    moving = perturbed(tangents[0] | tangents[1])
    wanted = frozenset(moving)
    by_rule = is_zero(tangents[2]) and all(described(name).gradient == "rule" for name in wanted)
    if not by_rule or (how.sums is None and any(map(is_parameter, wanted))):
        return jvp_of_perturbed(partial(_lazily, how), primals, tangents)
    outputs, measured, ahead = for_backward(how.pipeline, wanted, *primals)
    results = how.total(outputs["loss"], primals[2]), outputs
    kept = (primals, outputs["loss"], measured, ahead)
    rule = _Ahead(how, wanted)
    tangent = linear_map(rule.pushforward, rule.pullback, kept, moving, results, opaque=False)
    return (*results, measured), (*tangent, zero_tangents(measured))


@dataclass(frozen=True)
class _Ahead:
    """The derivatives of the total and the outputs, given gradients that were made ahead."""

    how: Weighted
    wanted: Names

    def _plain(self, point: Point, moved: Arrays) -> tuple[Array, Row]:
        outputs = self.how.pipeline.plain_outputs(*point[:2], moved)
        return self.how.total(outputs["loss"], point[2]), outputs

    def _trained(self, point: Point) -> Arrays:
        return {name: (point[0] | point[1])[name] for name in self.wanted}

    def pushforward(self, kept: Any, tangents: Arrays) -> tuple[Array, Row]:
        point = _spoiled(*kept[:2])
        total, outputs = jax.jvp(partial(self._plain, point), (self._trained(point),), (tangents,))[
            1
        ]
        if self.how.sums == ():
            gradients = self._gradients(kept, (jnp.ones_like(total), None))
            terms = {
                name: product(x, tangents[name].astype(x.dtype)).sum()
                for name, x in gradients.items()
            }
            options = sum(terms.pop(name) for name in sorted(self.wanted & point[1].keys()))
            total = (
                sum(self.how.pipeline.dispatch.shards.sum_over_classes([*terms.values()])) + options
            )
        return total, outputs

    def pullback(self, kept: Any, cotangents: tuple[Array | None, Row]) -> Arrays:
        gradients = self._gradients(kept, cotangents)
        return {name: gradients[name].astype(x.dtype) for name, x in self._trained(kept[0]).items()}

    def _gradients(self, kept: Any, cotangents: Any) -> Arrays:
        """In the loss's type. Each branch is handed only what it reads, so the rest is dropped."""
        point, losses, measured, ahead = kept

        def widened(gradients: Arrays) -> Arrays:
            return {name: x.astype(losses.dtype) for name, x in gradients.items()}

        def plain(point: Point, losses: Array, cotangents: Any, *_: Any) -> Arrays:
            function = partial(self._plain, _spoiled(point, losses))
            return widened(vjp_of_given(function, self._trained(point), cotangents))

        if jax.tree.leaves(cotangents[1]):
            return differentiated_as(plain, lambda *x: widened(self._anew(self.wanted, *x)))(
                point, losses, cotangents, measured
            )
        return differentiated_as(plain, self._scaled)(
            point, losses, cotangents, measured if self.how.sums else None, ahead
        )

    def _of_rows(self, cotangent: Array, like: Array) -> Array:
        """The cotangent of the sum that each row is in."""
        if cotangent.shape == like.shape:
            return cotangent
        return jax.linear_transpose(self.how.summed, like)(cotangent)[0]

    def _anew(
        self, wanted: Names, point: Point, losses: Array, cotangents: Any, measured: Measured
    ) -> Arrays:
        of_total, of_outputs = cotangents
        given = {name: x for name, x in of_outputs.items() if x is not None}
        if of_total is not None:
            of_losses = vjp_of_given(lambda x: self.how.total(x, point[2]), losses, of_total)
            given["loss"] = of_losses + given.get("loss", 0)
        return self.how.pipeline.gradients(wanted, *point[:2], measured, given)

    def _scaled(
        self, point: Point, losses: Array, cotangents: Any, measured: Any, ahead: Arrays
    ) -> Arrays:
        pipeline, cotangent = self.how.pipeline, cotangents[0]
        of_rows = self._of_rows(cotangent, losses) if cotangent.ndim else cotangent
        shared = frozenset(filter(is_parameter, self.wanted))

        def scaled(gradient: Array, by: Array) -> Array:
            by = by.reshape(by.shape + (1,) * (gradient.ndim - by.ndim))
            return jnp.where(by == 0, 0, product(gradient.astype(by.dtype), by))

        def finished(names: Names, by: Array) -> Arrays:
            gradients = pipeline.run(
                partial(pipeline.source.finish, wanted=names), *point[:2], ahead
            )
            return pipeline.totalled(
                {name: scaled(x, by) for name, x in gradients.items()}, point[1]
            )

        def anew() -> Arrays:
            gradients = self._anew(shared, point, losses, cotangents, measured)
            return {name: x.astype(losses.dtype) for name, x in gradients.items()}

        if not (shared and cotangent.ndim):
            return finished(self.wanted, of_rows)
        # A mean or a sum over a `vmap` gives every element the same cotangent.
        low, high = cotangent.min(), cotangent.max()
        return finished(self.wanted - shared, of_rows) | lax.cond(
            low == high, partial(finished, shared, high), anew
        )


def _spoiled(point: Point, losses: Array) -> Point:
    """The plain form cleans a row of NaN, so its weight must carry that to its derivatives."""
    return *point[:2], spoiled(jnp.isnan(losses) & (point[2] != 0), point[2])
