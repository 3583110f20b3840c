"""A product in which 0 prevails, in its value and in its derivatives of every order.

JAX's own rules multiply a masked row's cotangent of 0 by whatever the row holds, and a probability
of 0 by a slope that has overflowed. Both give NaN, and a `where` guards only the order it is
written for.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxloss_kernels.varying import vary, varying_axes


def product(first: Any, second: Any) -> Array:
    """`first * second`, with 0 * inf = 0. NaN spreads as usual, but not into a cotangent of 0."""
    return _product_p.bind(*_alike(first, second), cotangents=(False, False))


def scaled(gradient: Array, cotangent: Array) -> Array:
    """Times a cotangent for its leading axes, in that one's type. A cotangent of 0 gives 0."""
    by = cotangent.reshape(cotangent.shape + (1,) * (gradient.ndim - cotangent.ndim))
    return jnp.where(by == 0, 0, product(gradient.astype(by.dtype), by))


def nan_where(condition: Array, value: Array) -> Array:
    """`value`, or NaN. No NaN is made unless it is needed, since `jax.debug_nans` would see it."""
    return value + 0 * jnp.where(condition, jnp.inf, jnp.zeros_like(value))


@jax.custom_jvp
def spoiled(condition: Array, value: Array) -> Array:
    """`nan_where`, with derivatives that are NaN there too."""
    return nan_where(condition, value)


@spoiled.defjvp
def _spoiled_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    condition, value = primals
    slope = nan_where(condition, jnp.ones_like(condition, value.dtype))
    return spoiled(*primals), product(slope, tangents[1])


def _alike(first: Any, second: Any) -> list[Array]:
    """With one shape, type and sharding."""
    dtype = jnp.result_type(first, second)
    both = jnp.broadcast_arrays(*(jnp.asarray(x).astype(dtype) for x in (first, second)))
    return vary(both, varying_axes(both))


def _apply(first: Array, second: Array, cotangents: tuple[bool, bool]) -> Array:
    def unless_overruled(x: Array, other: Array, by_cotangent: bool) -> Array:
        return jnp.where((other == 0) & (by_cotangent or jnp.isinf(x)), 0, x)

    return unless_overruled(first, second, cotangents[1]) * unless_overruled(
        second, first, cotangents[0]
    )


def _transpose(cotangent: Any, first: Any, second: Any, cotangents: tuple[bool, bool]) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(first):
        return [_product_p.bind(cotangent, second, cotangents=(True, cotangents[1])), None]
    return [None, _product_p.bind(first, cotangent, cotangents=(cotangents[0], True))]


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    return _product_p.bind(*_alike(*jax.vmap(lambda *x: x, tuple(axes))(*operands)), **params), 0


_product_p = Primitive("jaxloss_product")
_product_p.def_impl(_apply)
_product_p.def_abstract_eval(lambda first, second, **_: first)
mlir.register_lowering(_product_p, mlir.lower_fun(_apply, multiple_results=False))
ad.defjvp(
    _product_p,
    lambda tangent, _, second, **params: _product_p.bind(tangent, second, **params),
    lambda tangent, first, _, **params: _product_p.bind(first, tangent, **params),
)
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
