"""What the primitives share that stand for a traced function, their parameter `jaxpr`."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import partial_eval


def call_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    # Lowering traces the function anew, which expands any high-level primitive in it.
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    primitive.def_impl(lambda *operands, jaxpr, **_: jaxpr_as_fun(jaxpr)(*operands))
    primitive.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
    return primitive


def pruned(jaxpr: Any, used: Sequence[bool], kept: Sequence[bool]) -> tuple[Any, list[bool]]:
    """With only the `used` results, and which operands remain: those `kept`, and those read."""
    smaller, remaining = partial_eval.dce_jaxpr(jaxpr.jaxpr, used, instantiate=kept)
    return ClosedJaxpr(smaller, jaxpr.consts), remaining


def narrowed(equation: Any, used: Sequence[bool], remaining: Sequence[bool], **params: Any) -> Any:
    """What a rule for dead code returns, given the new parameters."""
    return remaining, equation.replace(
        invars=list(compress(equation.invars, remaining)),
        outvars=list(compress(equation.outvars, used)),
        params=params,
        effects=params["jaxpr"].effects,
    )
