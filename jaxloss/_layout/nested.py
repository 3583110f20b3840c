"""A `shard_map` inside the caller's own, which has mapped only some of the mesh's axes.

JAX cannot compile the gradient of a nested `shard_map` that hands residuals to its backward pass.
Here the backward pass is a map of its own, which differentiates inside and so repeats the forward
pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._inputs.table import Inputs
from jaxloss._primitives.linear_map import is_zero, linear_map, vjp_of_given, zero_tangents


def nested_shard_map(
    function: Callable[[Inputs], Any],
    in_specs: tuple[dict[str, Any]],
    out_specs: Any,
    **where: Any,
) -> Callable[[Inputs], Any]:
    """`jax.shard_map`, for a function of one dictionary."""
    shard_map = partial(jax.shard_map, **where)
    forward = shard_map(function, in_specs=in_specs, out_specs=out_specs)
    mapped = jax.custom_jvp(forward)

    def pushforward(inputs: Inputs, tangents: Inputs) -> Any:
        moving = {name: inputs[name] for name in tangents}
        return jax.jvp(lambda x: _floating(forward(inputs | x)), (moving,), (tangents,))[1]

    def pullback(names: list[str], inputs: Inputs, cotangents: Any) -> Inputs:
        def on_device(inputs: Inputs, cotangents: Any) -> Inputs:
            moving = {name: inputs[name] for name in names}
            return vjp_of_given(lambda x: _floating(function(inputs | x)), moving, cotangents)

        specs = {name: in_specs[0][name] for name in names}
        backward = shard_map(on_device, in_specs=(*in_specs, out_specs), out_specs=specs)
        return backward(inputs, cotangents)

    @partial(mapped.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Inputs], tangents: tuple[Inputs]) -> Any:
        results = mapped(*primals)
        moving = {name: tangent for name, tangent in tangents[0].items() if not is_zero(tangent)}
        backward = partial(pullback, list(moving))
        found = linear_map(pushforward, backward, primals[0], moving, _floating(results))
        return results, jax.tree.map(
            lambda zero, tangent: zero if tangent is None else tangent,
            zero_tangents(results),
            found,
        )

    return mapped


def _floating(results: Any) -> Any:
    def kept(result: Array) -> Array | None:
        return result if jnp.issubdtype(result.dtype, jnp.floating) else None

    return jax.tree.map(kept, results)
