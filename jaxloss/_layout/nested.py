"""A `shard_map` inside the caller's own, which has mapped only some of the mesh's axes.

JAX cannot compile the gradient of a nested `shard_map` that hands residuals to its backward pass.
Here the backward pass is a map of its own, which differentiates inside and so repeats the forward
pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jaxloss._inputs.table import Inputs
from jaxloss._primitives.with_rules import pulled_back, pushed_forward, with_rules


def nested_shard_map(
    function: Callable[[Inputs], Any],
    in_specs: tuple[dict[str, Any]],
    out_specs: Any,
    **where: Any,
) -> Callable[[Inputs], Any]:
    """`jax.shard_map`, for a function of one dictionary."""
    shard_map = partial(jax.shard_map, **where)
    forward = shard_map(function, in_specs=in_specs, out_specs=out_specs)

    def pullback(names: list[str], inputs: Inputs, cotangents: Any) -> Inputs:
        specs = {name: in_specs[0][name] for name in names}
        on_device = partial(pulled_back, function, names)
        backward = shard_map(on_device, in_specs=(*in_specs, out_specs), out_specs=specs)
        return backward(inputs, cotangents)

    return with_rules(forward, partial(pushed_forward, forward), pullback)
