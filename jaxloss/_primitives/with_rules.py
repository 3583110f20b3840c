"""A function of a dictionary of arrays, with its two derivatives given as functions too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._primitives.linear_map import Tree, is_zero, linear_map, vjp_of_given, zero_tangents

Named = dict[Any, Array]
Function = Callable[[Named], Tree]


def floating(results: Tree) -> Tree:
    """With None for those that have no derivative."""

    def kept(result: Array) -> Array | None:
        return result if jnp.issubdtype(result.dtype, jnp.inexact) else None

    return jax.tree.map(kept, results)


def pushed_forward(function: Function, inputs: Named, tangents: Named) -> Tree:
    moving = {name: inputs[name] for name in tangents}
    return jax.jvp(lambda x: floating(function(inputs | x)), (moving,), (tangents,))[1]


def pulled_back(function: Function, names: list[Any], inputs: Named, cotangents: Tree) -> Named:
    moving = {name: inputs[name] for name in names}
    return vjp_of_given(lambda x: floating(function(inputs | x)), moving, cotangents)


def with_rules(
    function: Function,
    pushforward: Callable[[Named, Named], Tree],
    pullback: Callable[[list[Any], Named, Tree], Named],
    opaque: bool = True,
) -> Function:
    """The rules stand for `pushed_forward` and `pulled_back`. See `linear_map` for `opaque`."""
    ruled = jax.custom_jvp(function)

    @partial(ruled.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Named], tangents: tuple[Named]) -> Any:
        results = ruled(*primals)
        moving = {name: tangent for name, tangent in tangents[0].items() if not is_zero(tangent)}
        backward = partial(pullback, list(moving))
        found = linear_map(pushforward, backward, primals[0], moving, floating(results), opaque)
        return results, jax.tree.map(
            lambda zero, tangent: zero if tangent is None else tangent,
            zero_tangents(results),
            found,
        )

    return ruled
