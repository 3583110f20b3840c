"""The places from which a call can be split over devices, each run as its user would."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_gradients_close, assert_trees_close, cotangent_like, expect, split_arrays
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxloss
from jaxloss import MeshLayout

DATA, MODEL = MeshLayout(batch="data"), MeshLayout(classes="model")
BOTH = MeshLayout(batch="data", classes="model")

# "auto" names its layout and "auto_unnamed" does not.
PLACES = ["explicit", "auto", "auto_unnamed", "shard_map", "parallelize"]

_WIDE = {"x", "logits", "log_probs", "teacher_logits", "where"}
_DIFFERENTIATED = ("x", "logits", "hidden", "head", "bias")


def make_mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 2, "model": 4}
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds)


def row_entries(layout, rank):
    entries = tuple(layout.batch) if isinstance(layout.batch, P) else (layout.batch,)
    return (*entries, *(None,) * rank)[:rank]


def spec_of(name, arguments, layout):
    """How `layout` splits the argument called `name`."""
    array = arguments[name]
    if name.endswith("head"):
        transposed = arguments.get(name.replace("head", "transpose_head"))
        return P(layout.classes, None) if transposed else P(None, layout.classes)
    if name.endswith(("bias", "class_weights")):
        return P(layout.classes)
    if name.endswith("hidden"):
        return P(*row_entries(layout, array.ndim - 1), None)
    if name in _WIDE or (name == "labels" and array.dtype.kind not in "iu"):
        entries = (*row_entries(layout, array.ndim - 1), layout.classes)
        broadcast = [name == "where" and size == 1 for size in array.shape]
        return P(*(None if flag else e for e, flag in zip(entries, broadcast, strict=True)))
    return P(*row_entries(layout, array.ndim))


class Place(NamedTuple):
    """`how` is one of `PLACES`. `sizes` are the mesh's, and `specs` replace the layout's own."""

    how: str
    layout: MeshLayout = BOTH
    sizes: tuple = (("data", 2), ("model", 4))
    specs: tuple = ()

    def __str__(self):
        return self.how

    @property
    def mesh(self):
        kind = AxisType.Explicit if self.how in ("explicit", "parallelize") else AxisType.Auto
        return make_mesh(kind, **dict(self.sizes))

    def in_specs(self, arrays, static):
        own = {name: spec_of(name, arrays | static, self.layout) for name in arrays}
        return own | dict(self.specs)

    def put(self, arrays, static):
        """The arrays as they stand before the call."""
        if self.how == "parallelize":
            return arrays
        specs = self.in_specs(arrays, static)
        return {n: jax.device_put(x, NamedSharding(self.mesh, specs[n])) for n, x in arrays.items()}

    def global_function(self, function, static):
        """`function` as one of a dictionary of whole arrays."""
        if self.how == "parallelize":
            parallel = jaxloss.parallelize(function, self.mesh, self.layout)
            return lambda arrays: parallel(**arrays, **static)
        named = {} if self.how in ("explicit", "auto_unnamed") else {"layout": self.layout}

        def call(arrays):
            return function(**arrays, **static, **named)

        def mapped(arrays):
            specs = self.in_specs(arrays, static)
            whole = jax.eval_shape(lambda: function(**_blank(arrays), **static))
            lead = next(
                specs[name] for name in ("x", "logits", "log_probs", "hidden") if name in specs
            )
            out_specs = jax.tree.map(lambda result: P(*tuple(lead)[: result.ndim]), whole)
            return jax.shard_map(call, mesh=self.mesh, in_specs=(specs,), out_specs=out_specs)(
                arrays
            )

        return mapped if self.how == "shard_map" else call

    def _prepared(self, name, wrt, cotangent, arguments):
        arrays, static = split_arrays(arguments)
        wrt = [key for key in _DIFFERENTIATED if key in arrays] if wrt is None else wrt
        return self, name, tuple(wrt), cotangent, tuple(static.items()), self.put(arrays, static)

    def run(self, name, wrt=None, cotangent=None, **arguments):
        """The value and gradients of the public function `name`."""
        return _differentiate(*self._prepared(name, wrt, cotangent, arguments))

    def compile(self, name, wrt=None, **arguments):
        return _differentiate.lower(*self._prepared(name, wrt, None, arguments)).compile()

    def call(self, function, **arguments):
        arrays, static = split_arrays(arguments)
        return jax.jit(self.global_function(function, static))(self.put(arrays, static))

    def check(self, name, wrt=None, **arguments):
        """From here, the public function `name` gives the reference's value and gradients."""
        value, gradients = self.run(name, wrt, **arguments)
        expected, pull = expect(name, **arguments)
        assert_trees_close(value, expected)
        assert_gradients_close(gradients, pull(cotangent_like(value)), arguments)
        return value, gradients


@partial(jax.jit, static_argnums=range(5))
def _differentiate(place, name, wrt, cotangent, static, arrays):
    function = place.global_function(getattr(jaxloss, name), dict(static))

    def projected(chosen):
        value = function(arrays | chosen)
        weights = cotangent_like(value) if cotangent is None else cotangent
        products = jax.tree.map(lambda x, weight: (x * weight).sum(), value, weights)
        return sum(jax.tree.leaves(products)), value

    gradients, value = jax.grad(projected, has_aux=True)({key: arrays[key] for key in wrt})
    return value, gradients


def _blank(arrays):
    return {name: jnp.zeros(np.shape(x), x.dtype) for name, x in arrays.items()}
