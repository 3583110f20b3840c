"""What a device must know and exchange when it holds only some rows or classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.differentiable import DIFFERENTIABLE
from jaxloss_kernels.tiles import Fold, Row, Summary, merge_stacked
from jaxloss_kernels.varying import vary, varying_axes


@dataclass(frozen=True)
class Shards:
    """The manual mesh axes over which rows and classes are split where a call runs."""

    batch: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    automatic: bool = False  # the compiler may have split the arrays too, in ways unknown here

    @property
    def class_shards(self) -> int:
        return math.prod(lax.axis_size(name) for name in self.classes)

    def first_column(self, width: int) -> Array:
        """The global index of this device's first class."""
        return (lax.axis_index(self.classes) if self.classes else jnp.int32(0)) * jnp.int32(width)

    def sum_over_classes(self, x: Any) -> Any:
        return lax.psum(vary(x, self.classes), self.classes) if self.classes else x

    def row_sums(self, *terms: Array) -> Sequence[Array]:
        """Each term's sum over all of a row's classes, in one collective."""
        sums = [x.sum(-1) for x in terms]
        return _unstacked(self.sum_over_classes(stacked(sums)), 0) if self.classes else sums

    def sum_over_batch(self, x: Any) -> Any:
        return lax.psum(vary(x, self.batch), self.batch) if self.batch else x

    def spread(self, arrays: Any, row: Any) -> tuple[Any, Any]:
        """Gives the operands of a derivative rule one type, so its loops need no collective.

        The sums that their gradients need are then placed here, outside the rule.
        """
        axes = varying_axes((arrays, row)) - set(self.classes)
        return vary(arrays, axes | set(self.classes)), vary(row, axes)

    def _in_own_slot(self, own: Array) -> Array:
        """A sum of such buffers is a gather whose derivatives are right to every order."""
        slots = jnp.arange(self.class_shards).reshape(-1, *(1,) * own.ndim)
        return jnp.where(slots == lax.axis_index(self.classes), own, 0)

    def gathered(self, own: Any) -> Any:
        return self.sum_over_classes(jax.tree.map(self._in_own_slot, own))

    @jax.named_scope("merge_class_shards")
    def merge(self, fold: Fold, summary: Summary, row: Row) -> Summary:
        """Merges all class shards' summaries in one collective, which differentiates to none."""
        # What is picked from several columns is 0 on all shards but one, and needs no slots.
        rank = min(x.ndim for x in jax.tree.leaves(summary))
        picked = {name: x for name, x in summary.sums.items() if x.ndim > rank}
        reduced = {name: x for name, x in summary.sums.items() if name not in picked}
        leaves, structure = jax.tree.flatten(summary._replace(sums=reduced))
        everyone, picked = self.sum_over_classes((self._in_own_slot(stacked(leaves)), picked))
        parts = jax.tree.unflatten(structure, _unstacked(everyone, 1))
        shift, sums = merge_stacked(fold, parts, row, DIFFERENTIABLE)
        return Summary(shift, sums | picked)


def stacked(parts: Sequence[Array]) -> Array:
    """`jnp.stack` has no derivative under a split `vmap` if one of the parts is a constant."""
    which = jnp.arange(len(parts)).reshape(-1, *(1,) * parts[0].ndim)
    return reduce(jnp.add, (jnp.where(which == index, x, 0) for index, x in enumerate(parts)))


def _unstacked(x: Array, axis: int) -> list[Array]:
    """`jnp.unstack` transposes to such a stack, if one of the parts is not read."""
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]
