"""A primitive that returns its operand, and does its work when it is lowered."""

from jax.extend.core import Primitive
from jax.interpreters import ad, batching


def identity_primitive(name: str) -> Primitive:
    """Tangents pass it by. Its lowering rule is left to the caller."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    ad.defjvp(primitive, lambda tangent, _: tangent)
    batching.defvectorized(primitive)
    return primitive
