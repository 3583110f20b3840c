"""The call of a loss that the caller's own function makes from each row's scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._inputs.table import Inputs, Per
from jaxloss._layout.shards import Shards
from jaxloss._run.loss import LossCall, Prepared
from jaxloss._run.row_function import RowFunction, spoiled_rows
from jaxloss_kernels.operands import in_rows
from jaxloss_kernels.varying import vary

MOST_KEPT_PROGRAMS = 32


@dataclass(frozen=True)
class RowLossCall(LossCall):
    """Gives the loss, and the leaves of each row's `aux`."""

    loss: RowFunction
    aux: RowFunction

    @property
    def results(self) -> Any:
        return self.loss_axes, Per.ROW

    def run(self, inputs: Inputs) -> Any:
        return _jitted(self)(inputs)

    def on_device(self, shards: Shards, inputs: Inputs) -> Any:
        return super().on_device(
            shards, inputs | {"hidden": vary(inputs["hidden"], self.loss.axes)}
        )

    def evaluate(self, prepared: Prepared) -> tuple[Array, list[Array]]:
        pipeline, (arrays, row, outer) = (
            replace(prepared.pipeline, function=self.loss),
            prepared.point,
        )
        weights = outer["weights"]
        read = {name: x for name, x in outer.items() if name in ("weights", *self.loss.names)}
        loss, outputs, *_ = self.scored(
            prepared._replace(pipeline=pipeline, point=(arrays, row, read))
        )
        aux = self.aux(outputs, weights != 0, outer) if self.aux.jaxpr.out_avals else []
        return loss, [spoiled_rows(jnp.isnan(weights), in_rows(weights != 0, x)) for x in aux]


@lru_cache(MOST_KEPT_PROGRAMS)
def _jitted(call: RowLossCall) -> Callable[[Inputs], Any]:
    """A `jit` with the call as a static argument would keep thousands of programs."""

    def row_loss(inputs: Inputs) -> Any:
        return call.of_inputs(inputs)

    return jax.jit(row_loss)
