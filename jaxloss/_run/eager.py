"""The rule that makes the gradients in the forward pass, for a cotangent of 1.

The backward pass only scales them, if that will do: if the total alone has a cotangent, and that is
one number for each gradient entry. Otherwise it makes the logits again, and JAX drops the gradients
that were made ahead.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._inputs.table import described, is_parameter
from jaxloss._primitives.linear_map import (
    differentiated_as,
    jvp_of_perturbed,
    linear_map,
    vjp_of_given,
    zero_tangents,
)
from jaxloss._primitives.with_rules import pushed_forward
from jaxloss._run.rules import for_backward, perturbed
from jaxloss._run.weighted import Point, Weighted, lazily
from jaxloss_kernels.product import product, scaled, spoiled
from jaxloss_kernels.source import Arrays, Names
from jaxloss_kernels.tiles import Row

eagerly = jax.custom_jvp(lazily, nondiff_argnums=(0,))


class _Kept(NamedTuple):
    point: Point
    read: Row  # the outputs that the loss follows from
    measured: Any  # None, like `ahead`, where it is not read
    ahead: Any

    @property
    def weights(self) -> Array:
        return self.point[2]["weights"]


@partial(eagerly.defjvp, symbolic_zeros=True)
def _eagerly_jvp(how: Weighted, primals: tuple[Point], tangents: Any) -> Any:
    (point,), ((of_arrays, of_row, of_outer),) = primals, tangents
    moving = perturbed(of_arrays | of_row)
    by_rule = {described(name).gradient for name in moving} == {"rule"}
    if not by_rule or (how.sums is None and any(map(is_parameter, moving))):
        return jvp_of_perturbed(partial(lazily, how), primals, tangents)
    rule = _Rule(how, frozenset(moving))
    held = how.pipeline.held_for(point[0], rule.wanted)
    outputs, measured, ahead = for_backward(how.pipeline, held, *point, None)
    kept = _Kept(point, how.pipeline.read(outputs), measured, ahead)
    total = partial(how.total, kept.read, point[1])
    results = total(point[2]), outputs
    of_total, of_outputs = linear_map(
        rule.pushforward, rule.pullback, kept, moving, results, opaque=False
    )
    if beside := perturbed(of_outer):
        of_total += pushed_forward(total, point[2], beside)
    return (*results, measured), (of_total, of_outputs, zero_tangents(measured))


@dataclass(frozen=True)
class _Rule:
    """Tangents and cotangents are pairs: of the total, and of the objective's outputs."""

    how: Weighted
    wanted: Names

    def pushforward(self, kept: _Kept, tangents: Arrays) -> tuple[Array, Row]:
        _, (total, outputs) = jax.jvp(
            partial(self._plain, kept), (self._trained(kept),), (tangents,)
        )
        if self.how.sums != ():
            return total, outputs
        gradients = self._gradients(kept, (jnp.ones_like(total), None))
        terms = {
            name: product(x, tangents[name].astype(x.dtype)).sum() for name, x in gradients.items()
        }
        # The options' gradients are summed over the class shards already.
        options = [terms.pop(name) for name in sorted(self.wanted & kept.point[1].keys())]
        arrays = self.how.pipeline.dispatch.shards.sum_over_classes([*terms.values()])
        return reduce(jnp.add, options + arrays), outputs

    def pullback(self, kept: _Kept, cotangents: Any) -> Arrays:
        gradients = self._gradients(kept, cotangents)
        return {name: gradients[name].astype(x.dtype) for name, x in self._trained(kept).items()}

    def _trained(self, kept: _Kept) -> Arrays:
        arrays, row, _ = kept.point
        return {name: (arrays | row)[name] for name in sorted(self.wanted)}

    def _plain(self, kept: _Kept, moved: Arrays) -> tuple[Array, Row]:
        pipeline, (arrays, row, outer) = self.how.pipeline, kept.point
        # The plain form cleans a row of NaN, so its weight must carry that to its derivatives.
        unsound = jnp.isnan(pipeline.losses(*lax.stop_gradient((kept.read, row, outer))))
        weights = spoiled(unsound & (kept.weights != 0), kept.weights)
        outputs = pipeline.plain_outputs(arrays, row, moved)
        return self.how.total(outputs, row, outer | {"weights": weights}), outputs

    def _gradients(self, kept: _Kept, cotangents: Any) -> Arrays:
        """In the loss's type. A `custom_jvp` keeps all its operands, so it gets no unread one."""

        def plain(kept: _Kept, cotangents: Any) -> Arrays:
            gradients = vjp_of_given(partial(self._plain, kept), self._trained(kept), cotangents)
            return {name: x.astype(kept.weights.dtype) for name, x in gradients.items()}

        if jax.tree.leaves(cotangents[1]):
            anew = differentiated_as(plain, partial(self._anew, self.wanted))
            return anew(kept._replace(ahead=None), cotangents)
        kept = kept if self.how.sums else kept._replace(measured=None)
        return differentiated_as(plain, self._scaled)(kept, cotangents)

    def _anew(self, names: Names, kept: _Kept, cotangents: Any) -> Arrays:
        (arrays, row, outer), (of_total, of_outputs) = kept.point, cotangents
        given = {name: x for name, x in of_outputs.items() if x is not None}
        if of_total is not None:
            total = partial(self.how.total, row=row, outer=outer)
            for name, x in vjp_of_given(total, kept.read, of_total).items():
                given[name] = x + given.get(name, 0)
        gradients = self.how.pipeline.gradients(names, arrays, row, kept.measured, given)
        return {name: x.astype(kept.weights.dtype) for name, x in gradients.items()}

    def _finished(self, names: Names, kept: _Kept, by: Array) -> Arrays:
        """The gradients that were made ahead, times one number or one for each row."""
        pipeline, (arrays, row, _) = self.how.pipeline, kept.point
        gradients = {name: scaled(kept.ahead[name], by) for name in sorted(names & {*kept.ahead})}
        if missing := names - gradients.keys():
            from_held = partial(pipeline.source.from_held, wanted=missing)
            gradients |= pipeline.run(from_held, arrays, row, kept.ahead, by, held=True)
        return pipeline.totalled({name: x.astype(by.dtype) for name, x in gradients.items()}, row)

    def _scaled(self, kept: _Kept, cotangents: Any) -> Arrays:
        of_total = cotangents[0]
        if not self.how.sums:
            return self._finished(self.wanted, kept, of_total)
        shared = frozenset(filter(is_parameter, self.wanted))
        (of_rows,) = jax.linear_transpose(self.how.summed, kept.weights)(of_total)
        gradients = self._finished(self.wanted - shared, kept, of_rows)
        if not shared:
            return gradients
        # A mean or a sum over a `vmap` gives every element the same cotangent.
        low, high = of_total.min(initial=jnp.inf), of_total.max(initial=-jnp.inf)
        return gradients | lax.cond(
            low == high,
            partial(self._finished, shared, kept, high),
            partial(self._anew, shared, kept, cotangents),
        )
