"""A caller's function of one row's scores, mapped over the rows with dropped ones kept out."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh

from jaxloss._inputs.table import Inputs, is_shared
from jaxloss._primitives.as_traced import as_traced
from jaxloss._primitives.fingerprint import equations
from jaxloss._primitives.with_rules import pulled_back, pushed_forward, with_rules
from jaxloss._stats import RowScores
from jaxloss_kernels.operands import any_in_row, in_rows
from jaxloss_kernels.product import spoiled
from jaxloss_kernels.tiles import Row
from jaxloss_kernels.varying import axes_of, vary, varying_axes


def spoiled_rows(mask: Array, x: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return spoiled(in_rows(mask, jnp.ones_like(x, bool)), x)


@jax.custom_jvp
def _with_value(x: Array, value: Array) -> Array:
    """`value`, with the derivatives of `x`."""
    return value


_with_value.defjvp(lambda primals, tangents: (_with_value(*primals), tangents[0]))


@dataclass(frozen=True)
class RowFunction:
    """A jaxpr from one row's scores, its `data` and closed-over values to a list of results."""

    key: Hashable  # equal for equal computations
    names: tuple[str, ...]  # of its operands
    mesh: AbstractMesh  # under which it was traced
    jaxpr: Any = field(compare=False)

    @property
    def scores(self) -> list[str]:
        """Those that it reads."""
        return [name for name in RowScores._fields if name in self.names]

    @property
    def axes(self) -> frozenset:
        """Of the caller's `shard_map`, over which it takes its scores and data to vary."""
        return axes_of(self.jaxpr.in_avals)

    @property
    def has_own_backward_pass(self) -> bool:
        """Which may not be linear, as that of `clip_gradient` is not, and so cannot run ahead."""
        return any("custom_vjp" in each.primitive.name for each in equations(self.jaxpr))

    def __call__(self, outputs: Row, counted: Array, given: Inputs) -> list[Array]:
        """Results in rows that are not `counted` mean nothing, and must get no cotangent."""
        inputs = {name: (outputs | given)[name] for name in self.names} | {"counted": counted}

        def pullback(names: list[str], inputs: Inputs, cotangents: list[Any]) -> Inputs:
            live = any_in_row(inputs["counted"], (x != 0 for x in cotangents if x is not None))
            inputs = inputs | {"counted": live}
            return pulled_back(self._of_rows, names, inputs, cotangents)

        return with_rules(self._of_rows, self._pushforward, pullback)(inputs)

    def _pushforward(self, inputs: Inputs, tangents: Inputs) -> list[Array]:
        """It sees no cotangent. So an unsound row is set aside, and is NaN unless it is masked."""
        counted, still = inputs["counted"], lax.stop_gradient(inputs)
        results = self._of_rows(still)
        ones = {name: jnp.ones_like(still[name]) for name in tangents}
        slopes = jax.tree.leaves(pushed_forward(self._of_rows, still, ones))
        steep = any_in_row(counted, (~jnp.isfinite(x) for x in slopes))
        unsound = any_in_row(counted, map(jnp.isnan, results))
        unsound |= any_in_row(steep, map(jnp.isinf, results))

        def with_them_aside(inputs: Inputs) -> list[Array]:
            found = self._of_rows(inputs | {"counted": counted & ~unsound}, unsound)
            return [spoiled_rows(unsound, x) for x in found]

        return pushed_forward(with_them_aside, inputs, tangents)

    def _of_rows(self, inputs: Inputs, moving: Array | None = None) -> list[Array]:
        """A counted row stands in for the others, whose NaN would reach closed-over values.

        Of those others, only the `moving` ones pass derivatives on.
        """
        counted = inputs["counted"]
        shared = {name for name in self.names if name not in self.scores and is_shared(name)}
        place = jnp.arange(math.prod(counted.shape), dtype=jnp.int32).reshape(counted.shape)
        is_last = place == jnp.where(counted, place, -1).max(initial=-1)

        def guarded(name: str, x: Array) -> Array:
            if name in shared:
                # The jaxpr fixes which of its own axes each operand varies over.
                fits = varying_axes(counted) & self.axes <= varying_axes(x)
                return jnp.where(counted.any(), x, lax.stop_gradient(x)) if fits else x
            alone = in_rows(is_last, lax.stop_gradient(x))
            stand_in = alone.sum(range(counted.ndim), keepdims=True).astype(x.dtype)
            if moving is not None and jnp.issubdtype(x.dtype, jnp.floating):
                stand_in = in_rows(moving, _with_value(x, stand_in + jnp.zeros_like(x)), stand_in)
            return in_rows(counted, x, stand_in)

        def of_row(_: Array, *operands: Array) -> list[Array]:
            return as_traced(self.mesh, jaxpr_as_fun(self.jaxpr), self.jaxpr.in_avals, operands)

        for _ in counted.shape:
            of_row = jax.vmap(of_row, (0, *(None if name in shared else 0 for name in self.names)))
        results = of_row(counted, *(guarded(name, inputs[name]) for name in self.names))
        return vary(results, varying_axes(inputs))
