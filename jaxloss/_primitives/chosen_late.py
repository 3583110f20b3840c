"""A function whose form is chosen when it is lowered, since tracing knows too little by then.

Only lowering sees the platform, the number of devices and whether the program is exported. The
primitive has no derivative, so it belongs inside a derivative rule.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import batching, mlir, partial_eval

from jaxloss._primitives.jaxpr_call import call_primitive, narrowed, pruned
from jaxloss._primitives.linear_map import Tree
from jaxloss._primitives.program import Program
from jaxloss_kernels.varying import zeros_of

Function = Callable[..., Tree]
Choose = Callable[[Program], Function | None]


def chosen_late(
    choose: Callable[[Program, Tree], Function | None],
    usual: Function,
    operands: Sequence[Tree],
    optional: Sequence[Tree] = (),
) -> Tree:
    """`(choose(program, result_types) or usual)(*operands, *optional)`.

    Neither may close over a traced value. What `usual` does not read of the `optional` operands,
    no other form may. Without `jit` nothing is lowered, and `usual` runs.
    """
    leaves, structure = jax.tree.flatten((*operands, *optional))
    jaxpr, like = jax.make_jaxpr(usual, return_shape=True)(*operands, *optional)
    x64 = jax.config.jax_enable_x64

    def flat(function: Function, *leaves: Array) -> list[Array]:
        with jax.enable_x64(x64):
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    needed = len(jax.tree.leaves(operands))
    flat_choose = _wrapping(lambda program: choose(program, like), flat)
    results = _late_p.bind(*leaves, jaxpr=jaxpr, choose=flat_choose, needed=needed)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _wrapping(choose: Choose, wrap: Function, **known: bool) -> Choose:
    """Chooses as `choose` does, and passes its choice to `wrap` before the operands."""

    def wrapped(program: Program) -> Function | None:
        chosen = choose(program._replace(**known))  # type: ignore[arg-type]
        return chosen and partial(wrap, chosen)

    return wrapped


def _lower(
    platform: str | None, context: Any, *operands: Any, jaxpr: Any, choose: Choose, needed: int
) -> Any:
    chosen = choose(Program.of(context, platform))

    def function(*operands: Array) -> list[Array]:
        if chosen is None:
            return jaxpr_as_fun(jaxpr)(*operands)
        traced = jax.make_jaxpr(chosen)(*operands)
        without_dead_code, _ = pruned(
            traced, [True] * len(traced.out_avals), [True] * len(operands)
        )
        return jaxpr_as_fun(without_dead_code)(*operands)

    return mlir.lower_fun(function)(context, *operands)


def _batch(
    batch: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: Any,
    choose: Choose,
    needed: int,
) -> Any:
    if all(axis is None for axis in axes):
        results = _late_p.bind(*operands, jaxpr=jaxpr, choose=choose, needed=needed)
        return results, [None] * len(results)

    def mapped(function: Function, *operands: Array) -> list[Array]:
        return jax.vmap(function, tuple(axes))(*operands)

    jaxpr = jax.make_jaxpr(partial(mapped, jaxpr_as_fun(jaxpr)))(*operands)
    choose = _wrapping(choose, mapped, mapped=True)
    results = _late_p.bind(*operands, jaxpr=jaxpr, choose=choose, needed=needed)
    return results, [0] * len(results)


def _without_unused(used: list[bool], *rest: Any) -> Any:
    equation = rest[-1]
    kinds, needed = equation.params["jaxpr"].in_avals, equation.params["needed"]
    if not any(used):
        return [False] * len(kinds), None
    kept = [index < needed for index in range(len(kinds))]
    jaxpr, remaining = pruned(equation.params["jaxpr"], used, kept)

    def of_remaining(function: Function, *operands: Array) -> list[Array]:
        given = iter(operands)
        whole = [next(given) if r else zeros_of(k) for r, k in zip(remaining, kinds, strict=True)]
        return list(compress(function(*whole), used))

    choose = _wrapping(equation.params["choose"], of_remaining)
    return narrowed(equation, used, remaining, jaxpr=jaxpr, choose=choose, needed=needed)


_late_p = call_primitive("jaxloss_pass")
for _platform in (None, "cpu", "cuda", "tpu"):
    mlir.register_lowering(_late_p, partial(_lower, _platform), _platform)
batching.fancy_primitive_batchers[_late_p] = _batch
partial_eval.dce_rules[_late_p] = _without_unused
