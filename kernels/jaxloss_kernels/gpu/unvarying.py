"""Hides from a kernel that its operands differ between the devices of a `shard_map`.

Pallas refuses to overwrite an array whose type says so. A kernel sees only its own device's data,
and `Flat` marks its results as varying again.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxloss_kernels.varying import varying_axes

_unvary_p = Primitive("jaxloss_unvary")
_unvary_p.def_impl(lambda array: array)
_unvary_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_unvary_p, lambda _, array: [array])


def unvarying(tree: Any) -> Any:
    return jax.tree.map(_unvary_p.bind, tree) if varying_axes(tree) else tree
