"""The three passes of a back end, as calls of one kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

from jax import Array

from jaxloss_kernels.pallas.batching import batchable
from jaxloss_kernels.pallas.row_pass import PassResults, RowPass
from jaxloss_kernels.tiles import Fold, Operands, Prepare, Summary, Write


@dataclass(frozen=True)
class KernelBackend(ABC):
    """Takes `[rows, classes]` operands. With `interpret`, the kernel runs on any platform."""

    interpret: bool = False
    in_place: bool = False  # whether a result overwrites its operand

    @abstractmethod
    def launch(self, row_pass: RowPass, operands: Operands) -> PassResults:
        """Calls the kernel. It need not work under `vmap`."""

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        return self._run(RowPass(fold=fold), operands)[0]

    def write(self, write: Write, operands: Operands) -> Array:
        return self._run(RowPass(write=write), operands)[1]

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        return self._run(RowPass(fold, prepare, write), operands)

    def _run(self, row_pass: RowPass, operands: Operands) -> tuple[Any, Any]:
        return batchable(partial(self.launch, row_pass), operands)
