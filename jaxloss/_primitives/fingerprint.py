"""A key that is equal for two traces of the same computation."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


class _Same:
    """Equal only for one object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def fingerprint(node: Any, source: Any) -> Hashable:
    """Of a jaxpr traced from the function `source`, which vouches for any Python code in it."""
    if isinstance(node, ClosedJaxpr | Jaxpr):
        if getattr(node, "consts", ()):
            return _Same(node)
        return _of_equations(getattr(node, "jaxpr", node), source)
    if type(node) in (tuple, list):
        return tuple(fingerprint(each, source) for each in node)
    if callable(node) or hasattr(node, "call_wrapped"):
        return _Same(source)  # a derivative rule or a callback, which is made anew in each trace
    return node if isinstance(node, Hashable) else _Same(node)


def _of_equations(jaxpr: Any, source: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def named(*variables: Any) -> Hashable:
        return tuple(
            (each.aval, np.asarray(each.val).tobytes())
            if isinstance(each, Literal)
            else (each.aval, numbers.setdefault(each, len(numbers)))
            for each in variables
        )

    inputs = named(*jaxpr.constvars, *jaxpr.invars)
    equations = tuple(
        (
            each.primitive,
            named(*each.invars, *each.outvars),
            fingerprint(sorted(each.params.items()), source),
        )
        for each in jaxpr.eqns
    )
    return inputs, equations, named(*jaxpr.outvars)
