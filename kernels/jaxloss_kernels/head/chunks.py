"""Rows in chunks, counted rows first, so that chunks holding none of them can be skipped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.bits import to_bits
from jaxloss_kernels.branching import everywhere, rarely
from jaxloss_kernels.operands import empty_slot, in_rows
from jaxloss_kernels.varying import zeros_of


def only_rows(live: Array, x: Array) -> Array:
    """A dropped row's NaN must not reach the head, nor the head's a dropped row."""
    return in_rows(live, x) if x.ndim > live.ndim else x


class Chunks:
    """Works on pytrees whose leaves are scalars or have one entry per row.

    Equal chunks need one loop body, so the last slides back, and its first slots are left empty.
    Rows may have several axes if they are one chunk.
    """

    def __init__(self, counted: Array, size: int, reordered: bool = False) -> None:
        """One chunk keeps the rows' order, unless it is to be `reordered` as several would be."""
        self.count = 1 if counted.size == size else -(-counted.size // size)
        self.counted, self.size = counted, size if self.count > 1 else counted.shape[0]
        self.reordered = reordered or self.count > 1
        if self.reordered:
            self.slot = jnp.cumsum(counted, dtype=jnp.int32) - 1
            self.used = self.slot[-1] + 1
            self.order = _counted_first(counted, self.slot)

    def start(self, index: Array | int) -> Array | int:
        """The place of a chunk's first slot, among the rows in their new order."""
        return 0 if self.count == 1 else jnp.minimum(index * self.size, len(self.order) - self.size)

    @jax.named_scope("take_chunk")
    def take(self, tree: Any, index: Array | int) -> Any:
        """One chunk of each leaf. Empty slots are zero, or harmless in a divisor."""
        if not self.reordered:
            return _emptied(self.counted, tree)
        place = self.start(index) + jnp.arange(self.size, dtype=jnp.int32)
        filled = (place >= index * self.size) & (place < self.used)
        rows = lax.dynamic_slice_in_dim(self.order, self.start(index), self.size)

        def taken(x: Array) -> Array:
            # A barrier each, so that a leaf which nothing reads is dropped.
            return _gather(*lax.optimization_barrier((x, rows)))

        return _emptied(filled, jax.tree.map(lambda x: taken(x) if x.ndim else x, tree))

    def take_any(self, tree: Any, index: Array | int) -> Any:
        """`take`, but empty slots may hold anything, which saves copying a batch of one chunk."""
        return self.take(tree, index) if self.reordered else tree

    @jax.named_scope("restore_rows")
    def restore(self, stacked: Any) -> Any:
        """From `[count, size, ...]` back to the rows' order, with zeros in uncounted rows."""

        def rows_of(x: Array) -> Array:
            x = x.reshape(self.count * self.size, *x.shape[2:])
            if self.reordered:
                slid = jnp.where(self.slot >= len(x) - self.size, len(x) - len(self.slot), 0)
                x = _gather(x, jnp.maximum(self.slot + slid, 0))
            return in_rows(self.counted, x)

        return jax.tree.map(rows_of, stacked)

    def scan[Carry](
        self, step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry
    ) -> tuple[Carry, Any]:
        """`lax.scan` over the chunk indices, with zeros for the chunks that it skips.

        The last goes first, so that whatever its empty slots write is overwritten.
        """
        if self.count == 1:
            carry, out = step(carry, 0)
            return carry, jax.tree.map(lambda x: x[None], out)
        step = jax.jit(step)  # traced once, for its types and for the loop

        # Unlike a loop with a run-time bound, a scan lets JAX drop results that nothing reads.
        def step_or_skip(carry: Carry, index: Array) -> tuple[Carry, Any]:
            _, kinds = jax.eval_shape(step, carry, index)

            def skip(carry: Carry, _: Array) -> tuple[Carry, Any]:
                return carry, jax.tree.map(zeros_of, kinds)

            return lax.cond(index * self.size < self.used, step, skip, carry, index)

        return lax.scan(step_or_skip, carry, jnp.arange(self.count, dtype=jnp.int32), reverse=True)


class SplitChunk(Chunks):
    """One chunk of rows that lie on several devices, and so move only if they have to."""

    def take(self, tree: Any, index: Array | int) -> Any:
        moved = rarely(partial(super().take, tree, index))
        return lax.cond(everywhere(self.counted), lambda: tree, moved)

    def restore(self, stacked: Any) -> Any:
        in_place = partial(jax.tree.map, lambda x: x[0], stacked)
        moved = rarely(partial(super().restore, stacked))
        return lax.cond(everywhere(self.counted), in_place, moved)


# `checkify` fails on a mapped scatter.
@jax.custom_batching.sequential_vmap
def _counted_first(counted: Array, slot: Array) -> Array:
    """The rows' indices. `slot` is each counted row's place among them."""
    rows = jnp.arange(len(counted), dtype=jnp.int32)
    place = jnp.where(counted, slot, slot[-1] + rows - slot)
    return jnp.zeros_like(slot).at[place].set(rows, unique_indices=True)


def _gather(x: Array, rows: Array) -> Array:
    return to_bits(x).at[rows].get(mode="promise_in_bounds").view(x.dtype)


def _emptied(filled: Array, tree: Any) -> Any:
    def leaf(path: Any, x: Array) -> Array:
        return in_rows(filled, x, empty_slot(getattr(path[-1], "key", ""))) if x.ndim else x

    return jax.tree.map_with_path(leaf, tree)
