"""The softmaxes on one device, and their derivative rule."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._inputs.table import Inputs, Per
from jaxloss._layout.shards import Shards
from jaxloss._primitives.linear_map import linear_map, zero_tangents
from jaxloss._run.backends import Dispatch
from jaxloss._run.call import Call
from jaxloss_kernels.arithmetic import softmax as passes
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.operands import Wide
from jaxloss_kernels.product import spoiled
from jaxloss_kernels.rounding import rounded
from jaxloss_kernels.tiles import Math, Row


@dataclass(frozen=True)
class SoftmaxCall(Call):
    logarithmic: bool

    results = Per.LOGIT

    def on_device(self, shards: Shards, inputs: Inputs) -> Array:
        logits = jax.ShapeDtypeStruct(inputs["logits"].shape, inputs["logits"].dtype)
        dispatch = self.dispatch(
            "log_softmax" if self.logarithmic else "softmax", inputs, logits, shards
        )
        return _normalize(self.logarithmic, dispatch, shards.spread(inputs, {})[0])[0]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _normalize(logarithmic: bool, dispatch: Dispatch, wide: Wide) -> tuple[Array, Row]:
    """The result, and the per-row normalizer from which it can be made again."""

    def forward(engine: Engine, wide: Wide) -> tuple[Array, Row]:
        row_pass = passes.forward(logarithmic, wide["logits"].dtype)
        summary, result = engine.fold_and_write(*row_pass, wide, {})
        return result, passes.normalizer(summary, {}, Math())

    return dispatch(forward, (wide,))


def _stored(x: Array, axis: int) -> Array:
    """With its classes on the caller's `axis`, or XLA would transpose it."""
    return jnp.moveaxis(lax.optimization_barrier(jnp.moveaxis(x, -1, axis)), axis, -1)


@partial(_normalize.defjvp, symbolic_zeros=True)
def _normalize_jvp(logarithmic: bool, dispatch: Dispatch, primals: Any, tangents: Any) -> Any:
    result, normalizer = _normalize(logarithmic, dispatch, *primals)
    # A 16-bit result is too coarse to differentiate from, so there the input is kept instead.
    coarse = result.dtype.itemsize == 2
    kept = (primals[0], normalizer) if coarse else ({"logits": result}, {})

    def pushforward(kept: tuple[Wide, Row], tangent: Array) -> Array:
        output = kept[0]["logits"]
        if coarse:
            output, _ = _normalize(
                logarithmic, dispatch, kept[0] | {"logits": output.astype(jnp.float32)}
            )
        # A row of NaN is set aside until the end, so that a caller can mask it.
        unsound = jnp.isnan(output)
        output = jnp.where(unsound, -1, output)
        absent = output == (-jnp.inf if logarithmic else 0)
        probability = jnp.exp(output) if logarithmic else output
        moving = jnp.where(absent, 0, tangent.astype(output.dtype))
        mean = dispatch.shards.sum_over_classes((probability * moving).sum(-1, keepdims=True))
        slope = jnp.where(absent, 0, 1) if logarithmic else probability
        return spoiled(unsound, slope * (moving - mean)).astype(tangent.dtype)

    def pullback(engine: Engine, kept: tuple[Wide, Row], cotangent: Array) -> Array:
        wide, row = kept
        # On a CPU, rounding an array that is stored anyway would copy it.
        on_cpu = engine.backend.on_cpu
        fold, prepare, write = passes.forward(logarithmic, jnp.float32)
        if coarse and engine.shards is None and engine.backend.fuses(write, wide["logits"]):
            # As a second result, the normalizer would split the forward pass into several kernels.
            # So would the parts that XLA shared with it, were the logits not widened first.
            logits = wide["logits"] if on_cpu else rounded(wide["logits"])
            wide = wide | {"logits": logits.astype(jnp.float32)}
            wide, row = {"logits": engine.fold_and_write(fold, prepare, write, wide, {})[1]}, {}
        if coarse:
            cotangent = _stored(cotangent, dispatch.axis) if on_cpu else rounded(cotangent)
        row_pass = passes.backward(logarithmic, cotangent.dtype)
        return engine.fold_and_write(*row_pass, wide | {"cotangent": cotangent}, row)[1]

    def backward(*operands: Any) -> Array:
        return dispatch.backward(pullback, operands)

    tangent = linear_map(pushforward, backward, kept, tangents[0]["logits"], result)
    return (result, normalizer), (tangent, zero_tangents(normalizer))
