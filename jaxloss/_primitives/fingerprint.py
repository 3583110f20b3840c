"""A key that is equal for two traces of the same computation."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params

from jaxloss._primitives.with_rules import floating, pushed_forward

_RULE = "jvp_jaxpr_fun"  # of a `custom_jvp`: Python code, which each trace wraps anew


def equations(jaxpr: Any) -> Iterator[Any]:
    """At every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def fingerprint(jaxpr: Any) -> Hashable:
    """What cannot be compared, such as the rule of a `custom_vjp`, equals nothing else."""
    if not any(_RULE in equation.params for equation in equations(jaxpr)):
        return _key(jaxpr)
    kinds = dict(enumerate(jaxpr.in_avals))
    moving = {index: kind for index, kind in floating(kinds).items() if kind is not None}
    derivative = partial(pushed_forward, lambda inputs: jaxpr_as_fun(jaxpr)(*inputs.values()))
    with suppress(Exception):  # a function with no derivative may still be evaluated
        return _key(jaxpr), _key(jax.make_jaxpr(derivative)(kinds, moving))
    return object()


def _key(node: Any) -> Hashable:
    if isinstance(node, ClosedJaxpr | Jaxpr):
        if getattr(node, "consts", ()):
            return node
        return _of_equations(getattr(node, "jaxpr", node))
    if type(node) in (tuple, list):
        return tuple(map(_key, node))
    with suppress(TypeError):
        return hash(node), node
    return object()


def _of_equations(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def named(*variables: Any) -> Hashable:
        return tuple(
            (each.aval, np.asarray(each.val).tobytes())
            if isinstance(each, Literal)
            else (each.aval, numbers.setdefault(each, len(numbers)))
            for each in variables
        )

    def of_equation(equation: Any) -> Hashable:
        params = sorted(item for item in equation.params.items() if item[0] != _RULE)
        return equation.primitive, named(*equation.invars, *equation.outvars), _key(params)

    inputs = named(*jaxpr.constvars, *jaxpr.invars)
    return inputs, tuple(map(of_equation, jaxpr.eqns)), named(*jaxpr.outvars)
