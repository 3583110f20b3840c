"""Presents a kernel back end, which takes matrices, as one that takes rows of any shape."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss_kernels.pallas.backend import KernelBackend
from jaxloss_kernels.tiles import Fold, Operands, Prepare, Summary, Sums, Write
from jaxloss_kernels.varying import vary, varying_axes
from jaxloss_kernels.xla import XlaBackend


def _flatten(operands: Operands) -> Operands:
    rows = operands.wide["logits"].shape[:-1]

    def matrix(values: Array) -> Array:
        classes = values.shape[-1]
        if values.size != classes:
            values = jnp.broadcast_to(values, (*rows, classes))
        return values.reshape(-1, classes)

    def vector(leaf: Array) -> Array:
        return leaf.reshape(-1) if leaf.shape == rows else leaf

    wide = jax.tree.map(matrix, operands.wide)
    return Operands(wide, *jax.tree.map(vector, (operands.row, operands.label)))


def _unflatten(results: Any, operands: Operands) -> Any:
    rows = operands.wide["logits"].shape[:-1]
    shaped = jax.tree.map(lambda result: result.reshape(rows + result.shape[1:]), results)
    return vary(shaped, varying_axes(operands))


@dataclass(frozen=True)
class Flat:
    kernels: KernelBackend
    one_pass: bool

    on_cpu = False

    def fuses(self, write: Write, logits: Array) -> bool:
        return False  # a kernel may have any number of results

    def pick(self, fold: Fold, operands: Operands) -> Sums:
        return XlaBackend().pick(fold, operands)

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        return _unflatten(self.kernels.fold(fold, _flatten(operands)), operands)

    def write(self, write: Write, operands: Operands) -> Array:
        return _unflatten(self.kernels.write(write, _flatten(operands)), operands)

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        results = self.kernels.fold_and_write(fold, prepare, write, _flatten(operands))
        return _unflatten(results, operands)
