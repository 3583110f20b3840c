"""`vmap` of a kernel: a batch of arrays is one array with more rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.pallas.row_pass import PassResults
from jaxloss_kernels.tiles import Operands


def batchable(launch: Callable[[Operands], PassResults], operands: Operands) -> PassResults:
    """`launch(operands)`, with a rule for `vmap`."""

    @jax.custom_batching.custom_vmap
    def unbatched(operands: Operands) -> PassResults:
        return launch(operands)

    @unbatched.def_vmap
    def batched(size: int, is_batched: list[Any], operands: Operands) -> tuple[PassResults, Any]:
        (mapped,) = is_batched
        rows = operands.wide["logits"].shape[-2]

        def stack(array: Array, is_mapped: bool, is_shared: bool, rank: int) -> Array:
            if is_shared and not is_mapped:
                return array
            shape = array.shape[is_mapped:]
            array = array.reshape(size if is_mapped else 1, *(shape or (1,)))
            array = jnp.broadcast_to(array, (size, rows, *shape[1:rank]))
            return array.reshape(size * rows, *shape[1:rank])

        wide = {
            name: stack(x, mapped.wide[name], x.dtype == jnp.bool_ and len(x) == 1, 2)
            for name, x in operands.wide.items()
        }
        row, label = jax.tree.map(
            lambda x, is_mapped: stack(x, is_mapped, x.ndim == 0, 1), operands[1:], mapped[1:]
        )
        outputs = batchable(launch, Operands(wide, row, label))
        outputs = jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return unbatched(jax.tree.map(jnp.asarray, operands))
