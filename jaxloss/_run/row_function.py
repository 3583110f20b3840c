"""A caller's function of one row's scores, mapped over the rows with dropped ones kept out."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh

from jaxloss._inputs.table import Inputs, kind_of
from jaxloss._primitives.as_traced import as_traced
from jaxloss._primitives.with_rules import pulled_back, pushed_forward, with_rules
from jaxloss._stats import RowScores
from jaxloss_kernels.tiles import Row
from jaxloss_kernels.varying import vary, varying_axes


def is_shared(name: str) -> bool:
    return kind_of(name) == "closure"


def in_rows(mask: Array, x: Array, otherwise: Array) -> Array:
    """`x` in the rows of the mask. It may have further axes."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, otherwise)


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

    def __call__(self, outputs: Row, counted: Array, given: Inputs) -> list[Array]:
        """Results in rows that are not `counted` mean nothing, and must get no cotangent."""
        inputs = {name: (outputs | given)[name] for name in self.names} | {"counted": counted}

        def pullback(names: list[str], inputs: Inputs, cotangents: list[Any]) -> Inputs:
            rank = inputs["counted"].ndim
            live = [(x != 0).any(range(rank, x.ndim)) for x in cotangents if x is not None]
            inputs = inputs | {"counted": inputs["counted"] & reduce(jnp.logical_or, live)}
            return pulled_back(self._of_rows, names, inputs, cotangents)

        return with_rules(self._of_rows, partial(pushed_forward, self._of_rows), pullback)(inputs)

    def _of_rows(self, inputs: Inputs) -> list[Array]:
        """A counted row stands in for the others, whose NaN would reach closed-over values."""
        counted = inputs["counted"]
        place = jnp.arange(math.prod(counted.shape), dtype=jnp.int32).reshape(counted.shape)
        is_last = place == jnp.where(counted, place, -1).max(initial=-1)
        own_axes = frozenset().union(*(x.manual_axis_type.varying for x in self.jaxpr.in_avals))

        def guarded(name: str, x: Array) -> Array:
            if is_shared(name):
                # The jaxpr fixes which of its own axes each operand varies over.
                fits = varying_axes(counted) & own_axes <= varying_axes(x)
                return jnp.where(counted.any(), x, lax.stop_gradient(x)) if fits else x
            alone = in_rows(is_last, lax.stop_gradient(x), jnp.zeros((), x.dtype))
            stand_in = alone.sum(range(counted.ndim), keepdims=True).astype(x.dtype)
            return in_rows(counted, x, stand_in)

        def of_row(_: Array, *operands: Array) -> list[Array]:
            return as_traced(self.mesh, jaxpr_as_fun(self.jaxpr), self.jaxpr.in_avals, operands)

        for _ in counted.shape:
            of_row = jax.vmap(of_row, (0, *(None if is_shared(name) else 0 for name in self.names)))
        results = of_row(counted, *(guarded(name, inputs[name]) for name in self.names))
        return vary(results, varying_axes(inputs))
