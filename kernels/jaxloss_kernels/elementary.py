"""`log`, `log1p` and `expm1`, accurate on every platform.

A TPU's own are off by up to 4000 ULP in float32, so there polynomials stand in. They never divide,
since its reciprocal is off by up to 200. Elsewhere each function lowers to JAX's own.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[[Array], Array]

_FLOAT32 = np.finfo(np.float32)
_ROOT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
# Highest power first. These interpolate (log1p(f) - f) / f**2 at the Chebyshev points of 1 + f in
# [sqrt(1/2), sqrt(2)], which leaves log1p within 1e-8.
_LOG_COEFFICIENTS = (
    *(-0.07673641, 0.12722673, -0.13127555, 0.14204855, -0.16626646),
    *(0.20001234, -0.2500078, 0.3333333, -0.49999997),
)
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(11, 1, -1))


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    """`x + x**2 * polynomial(x)`. The leading term is exact, which keeps a tiny `x` intact."""
    total = coefficients[0] * x
    for coefficient in coefficients[1:]:
        total = (total + coefficient) * x
    return x + total * x


def _logarithm(x: Array, less_one: Array) -> Array:
    """Near 1 it reads only `less_one`, which may hold bits of `x - 1` that `x` has lost."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - _ROOT_HALF_BITS) >> _FLOAT32.nmant
    mantissa = lax.bitcast_convert_type(bits - (exponent << _FLOAT32.nmant), jnp.float32)
    of_mantissa = _series(jnp.where(exponent == 0, less_one, mantissa - 1), _LOG_COEFFICIENTS)
    is_normal = (x >= _FLOAT32.tiny) & (x < jnp.inf)
    return jnp.where(is_normal, exponent.astype(x.dtype) * math.log(2) + of_mantissa, lax.log(x))


def polynomial_log1p(x: Array) -> Array:
    """Of float32, within 3 ULP. Public for the TPU kernel, since Mosaic lowers no new primitive."""
    return _logarithm(1 + x, x)


def _polynomial_log(x: Array) -> Array:
    return _logarithm(x, x - 1)


def _polynomial_expm1(x: Array) -> Array:
    # Further out, the subtraction hardly magnifies the exponential's error.
    return jnp.where(abs(x) < 1, _series(x, _EXP_COEFFICIENTS), lax.exp(x) - 1)


def _replaced_on_tpu(native: Function, polynomial: Function) -> Function:
    """A primitive, because the platform is not known before lowering. It has `native`'s slopes."""

    def on_tpu(x: Array) -> Array:
        return polynomial(x) if x.dtype == jnp.float32 else native(x)

    primitive = Primitive(f"jaxloss_{native.__name__}")
    primitive.def_impl(lambda x: lax.platform_dependent(x, tpu=on_tpu, default=native))
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(native, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_tpu, multiple_results=False), "tpu")
    ad.defjvp(primitive, lambda tangent, x: jax.jvp(native, (x,), (tangent,))[1])
    batching.defvectorized(primitive)
    return primitive.bind


log = _replaced_on_tpu(lax.log, _polynomial_log)
log1p = _replaced_on_tpu(lax.log1p, polynomial_log1p)
expm1 = _replaced_on_tpu(lax.expm1, _polynomial_expm1)
