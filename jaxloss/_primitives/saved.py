"""Keeping a few numbers per row through `jax.checkpoint`, which spares the head a matmul."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

CHECKPOINT_NAME = "jaxloss_row_statistics"


def saved(tree: Any) -> Any:
    """The same arrays. Their name lets a policy offload them."""
    return jax.tree.map(lambda x: checkpoint_name(_saved_p.bind(x), CHECKPOINT_NAME), tree)


def _never_repeated(policy: Any, unknown: Any, repeated: Any, equation: Any) -> Any:
    """Puts the equation in the forward pass only, as JAX does with one that a policy saves."""
    if unknown[0]:
        return None, equation, [True], [True], []
    return equation, None, [False], [False], []


_saved_p = Primitive("jaxloss_saved")
_saved_p.def_impl(lambda x: x)
_saved_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_saved_p, lambda _, x: [x])
ad.defjvp(_saved_p, lambda tangent, _: tangent)
batching.defvectorized(_saved_p)
partial_eval.partial_eval_jaxpr_custom_rules[_saved_p] = _never_repeated
