"""A checked call: from its inputs to each device's share of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import jax
from jax.typing import DTypeLike

from jaxloss._inputs.axes import classes_back, classes_last, original_axis
from jaxloss._inputs.checks import choice
from jaxloss._inputs.stored import as_stored
from jaxloss._inputs.table import Inputs, Per
from jaxloss._layout import MeshLayout
from jaxloss._layout.distribute import distribute
from jaxloss._layout.shards import Shards
from jaxloss._primitives.program import noting_origin
from jaxloss._run.backends import Dispatch, Implementation


@dataclass(frozen=True)
class Call(ABC):
    """Everything static about a call."""

    axes: tuple[int, ...]  # the class axes of the caller's logits
    layout: MeshLayout | None
    implementation: Implementation

    def __post_init__(self) -> None:
        choice("implementation", self.implementation, get_args(Implementation))

    @property
    @abstractmethod
    def results(self) -> Any:
        """The axes of the results, as `distribute` takes them."""

    @abstractmethod
    def on_device(self, shards: Shards, inputs: Inputs) -> Any:
        """The results of one device's inputs, which have their classes last."""

    @property
    def transposed(self) -> frozenset[str]:
        return frozenset()

    @property
    def operand_type(self) -> DTypeLike | None:
        return None

    def dispatch(
        self,
        kind: str,
        arrays: Inputs,
        logits: jax.ShapeDtypeStruct,
        shards: Shards,
        tiled: bool = False,
    ) -> Dispatch:
        axis = original_axis(logits.ndim - 1, self.axes)
        # A mask or dense targets are often computed, and a kernel would have them stored.
        timed = kind if tiled or len(arrays) == 1 else None
        return Dispatch(self.implementation, timed, logits, shards, axis, tiled)

    def run(self, inputs: Inputs) -> Any:
        noted = {name: noting_origin(x) for name, x in inputs.items() if name == "logits"}
        return self._run(inputs | noted)

    @partial(jax.jit, static_argnums=0)
    def _run(self, inputs: Inputs) -> Any:
        return self.of_inputs(inputs)

    @jax.named_scope("jaxloss")
    def of_inputs(self, inputs: Inputs) -> Any:
        canonical = classes_last(as_stored(inputs), self.axes)
        found = distribute(
            self.on_device, canonical, self.results, self.layout, self.transposed, self.operand_type
        )
        return (
            classes_back(found, inputs["logits"], self.axes) if self.results is Per.LOGIT else found
        )
