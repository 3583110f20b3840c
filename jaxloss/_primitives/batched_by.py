"""A function with a rule of its own for `vmap`.

`custom_vmap` has no reverse mode. This primitive stands for the function until it is
differentiated, and then gives way to it.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxloss._primitives.jaxpr_call import call_primitive, narrowed, pruned
from jaxloss._primitives.linear_map import Tree, jvp_of_perturbed

Rule = Callable[[int, Tree, Tree], Tree | None]


def batched_by(rule: Rule, function: Callable[[Tree], Tree], operands: Tree) -> Tree:
    """`function(operands)`, which may close over no traced value.

    Under `vmap`, `rule(size, is_mapped, operands)` gets the mapped axes first. It gives results
    that are all mapped, or None to leave them to JAX.
    """
    leaves, structure = jax.tree.flatten(operands)
    jaxpr, like = jax.make_jaxpr(function, return_shape=True)(operands)

    def flat_rule(size: int, *flat: Sequence[Any]) -> list[Array]:
        return jax.tree.leaves(rule(size, *(jax.tree.unflatten(structure, x) for x in flat)))

    results = _call_p.bind(*leaves, jaxpr=jaxpr, rule=flat_rule)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _apply(*operands: Array, jaxpr: Any, rule: Any) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _batch(
    batch: Any, operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any, rule: Any
) -> Any:
    mapped = [axis is not None for axis in axes]
    if not any(mapped):
        return _call_p.bind(*operands, jaxpr=jaxpr, rule=rule), [None] * len(jaxpr.out_avals)
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    results = rule(batch.size, mapped, moved) or jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))(
        *operands
    )
    return results, [0] * len(results)


def _without_unused(used: list[bool], *rest: Any) -> Any:
    """Lets JAX drop the passes whose results nothing reads."""
    equation = rest[-1]
    jaxpr, rule = equation.params["jaxpr"], equation.params["rule"]
    if not any(used):
        return [False] * len(equation.invars), None
    jaxpr, remaining = pruned(jaxpr, used, [True] * len(equation.invars))

    def pruned_rule(*arguments: Any) -> list[Array]:
        return list(compress(rule(*arguments), used))

    return narrowed(equation, used, remaining, jaxpr=jaxpr, rule=pruned_rule)


_call_p = call_primitive("jaxloss_batched_by")
mlir.register_lowering(_call_p, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_call_p] = lambda primals, tangents, jaxpr, rule: jvp_of_perturbed(
    jaxpr_as_fun(jaxpr), list(primals), list(tangents)
)
batching.fancy_primitive_batchers[_call_p] = _batch
partial_eval.dce_rules[_call_p] = _without_unused
