"""The head's matmuls, for one chunk of rows and one tile of classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

from jaxloss_kernels import columns
from jaxloss_kernels.bits import slice_along
from jaxloss_kernels.cpu import host
from jaxloss_kernels.head.float16 import against_gains
from jaxloss_kernels.head.plan import CPU_FEWEST_WIDENED, CPU_MOST_WIDENED
from jaxloss_kernels.operands import LABELS, from_column
from jaxloss_kernels.sizes import resized
from jaxloss_kernels.tiles import Row, accumulator_type

Axes = tuple[int, ...]


def common_type(first: Array, second: Array) -> DTypeLike:
    """JAX's promotion of two floating types, which its strict mode would refuse."""
    same = first.dtype == second.dtype
    return first.dtype if same else accumulator_type(first.dtype, second.dtype)


class ClassTile(NamedTuple):
    """Equal tiles need one loop body, so the last slides back and overlaps the one before."""

    number: Array | int
    start: Array | int
    size: int
    overlap: Array | None  # how many of its first classes belong to the tile before

    def view(self, row: Row) -> Row:
        """The row as this tile sees it."""
        row = from_column(row, self.start)
        if self.overlap is None:
            return row
        # A label in the overlap counts as lying before this tile.
        return row | {n: jnp.where(row[n] < self.overlap, -1, row[n]) for n in LABELS if n in row}


def scan_tiles[Carry](
    step: Callable[[Carry, ClassTile], tuple[Carry, Any]], carry: Carry, classes: int, size: int
) -> tuple[Carry, Any]:
    """`lax.scan` over class tiles. The last goes first, so that its overlap is overwritten."""
    if size == classes:
        carry, out = step(carry, ClassTile(0, 0, size, None))
        return carry, jax.tree.map(lambda x: x[None], out)

    def at_index(carry: Carry, index: Array) -> tuple[Carry, Any]:
        start = jnp.minimum(index * size, classes - size)
        overlap = index * size - start if classes % size else None
        return step(carry, ClassTile(index, start, size, overlap))

    return lax.scan(at_index, carry, jnp.arange(-(-classes // size), dtype=jnp.int32), reverse=True)


def _pays_to_widen(*operands: Array) -> bool:
    small = all(not is_symbolic_dim(x.size) and x.size <= CPU_MOST_WIDENED for x in operands)
    return small and host.emulates_bfloat16()


def _window(logits: Array, start: Array | int, size: int) -> Array:
    """Columns that lie past the last are zeros."""
    if isinstance(start, int):
        return resized(logits, logits.ndim - 1, size)
    padded = resized(logits, logits.ndim - 1, logits.shape[-1] + size)
    return lax.dynamic_slice_in_dim(padded, start, size, -1)


@dataclass(frozen=True)
class Projection:
    """`hidden @ head + bias`, accumulated and returned in `dtype`."""

    head: Array
    bias: Array | None
    classes: int  # of the call. A teacher may have more or fewer, which are then padding
    transposed: bool
    precision: lax.PrecisionLike
    dtype: DTypeLike
    fenced: bool  # on a CPU, a matmul fused with its neighbours loses its fast kernel
    block: int | None = None  # the most rows that one matmul may add up

    @property
    def class_axis(self) -> int:
        return 0 if self.transposed else 1

    def operand_type(self, hidden: Array) -> DTypeLike:
        return common_type(hidden, self.head)

    def fence[Tree](self, arrays: Tree) -> Tree:
        return lax.optimization_barrier(arrays) if self.fenced else arrays

    def _multiplied_in(self, first: Array, second: Array) -> DTypeLike:
        common = common_type(first, second)
        widened = self.fenced and common == jnp.bfloat16 and self.classes >= CPU_FEWEST_WIDENED
        widened = widened and _pays_to_widen(first, second)
        return jnp.float32 if widened else common  # the products are the same

    def _matmul(
        self, left: Array, left_axes: Axes, right: Array, right_axes: Axes, batch: Axes = ()
    ) -> Array:
        # Axes are named rather than moved: transposing bfloat16 widens it on a CPU.
        common = self._multiplied_in(left, right)
        left, right = self.fence((left.astype(common), right.astype(common)))
        axes = ((left_axes, right_axes), (batch, batch))
        return self.fence(lax.dot_general(left, right, axes, self.precision, self.dtype))

    def _over_rows(self, left: Array, right: Array) -> Array:
        """A CPU's matmul adds its terms in turn, so a long sum is more accurate in blocks."""
        rows = tuple(range(left.ndim - 1))
        if self.block is None or len(left) <= self.block:
            return self._matmul(left, rows, right, rows)
        # Unless the blocks come out even, the rows are copied.
        size = min(range(self.block, self.block // 2, -1), key=lambda size: len(left) % size)
        even = len(left) - len(left) % size
        first, second = (x[:even].reshape(even // size, size, x.shape[1]) for x in (left, right))
        total = self._matmul(first, (1,), second, (1,), batch=(0,)).sum(0)
        return total if even == len(left) else total + self._over_rows(left[even:], right[even:])

    def _head_tile(self, tile: ClassTile) -> Array:
        return slice_along(self.head, tile.start, tile.size, self.class_axis)

    def without_padding(self, head: Array, row: Row) -> Array:
        """Zeroes padding classes, which may hold anything."""
        if "num_classes" not in row:
            return head
        column = lax.broadcasted_iota(jnp.int32, head.shape, self.class_axis)
        return jnp.where(column < row["num_classes"], head, 0)

    def _product(self, hidden: Array, tile: ClassTile) -> Array:
        head = self._head_tile(tile)
        logits = self._matmul(hidden, (hidden.ndim - 1,), head, (1 - self.class_axis,))
        if self.bias is None:
            return logits
        bias = slice_along(self.bias, tile.start, tile.size, 0).astype(self.dtype)
        return logits + lax.broadcast_to_rank(bias, logits.ndim)

    @jax.named_scope("head_logits")
    def logits(self, hidden: Array, tile: ClassTile, exclude: Array | None = None) -> Array:
        width = self.head.shape[self.class_axis]
        if tile.size == self.classes or tile.size > width:
            logits = _window(
                self._product(hidden, ClassTile(0, 0, width, None)), tile.start, tile.size
            )
        elif width < self.classes:
            own = tile._replace(start=jnp.minimum(tile.start, width - tile.size))
            logits = _window(self._product(hidden, own), tile.start - own.start, tile.size)
        else:
            logits = self._product(hidden, tile)
        if exclude is not None:
            logits = columns.written(logits, exclude, -jnp.inf)
        if tile.overlap is None:
            return logits
        # Only the columns that can overlap are touched, which XLA does in place.
        logits = lax.optimization_barrier(logits)
        edge = logits[..., : -self.classes % tile.size]
        repeated = lax.broadcasted_iota(jnp.int32, edge.shape, edge.ndim - 1) < tile.overlap
        edge = lax.optimization_barrier(jnp.where(repeated, -jnp.inf, edge))
        return lax.optimization_barrier(lax.dynamic_update_slice_in_dim(logits, edge, 0, -1))

    @jax.named_scope("head_gradients")
    def gradients(
        self, hidden: Array, tile: ClassTile, row: Row, gradient: Array, wanted: frozenset[str]
    ) -> dict[str, Array]:
        """What the `gradient` of a tile's logits adds to the `wanted` gradients."""
        parts, rows = {}, tuple(range(hidden.ndim - 1))
        gain = row["gain"][..., None] if "gain" in row else None

        def unscaled(x: Array, by: Array | None) -> Array:
            return x if by is None else x / by.astype(x.dtype)

        head = self.without_padding(self._head_tile(tile), row)
        if all(self._multiplied_in(gradient, x) == jnp.float32 for x in (hidden, head)):
            gradient = gradient.astype(jnp.float32)
        gradient = self.fence(gradient)  # or it is computed anew for each matmul
        if "hidden" in wanted:
            part = self._matmul(gradient, (len(rows),), head, (self.class_axis,))
            parts["hidden"] = unscaled(part, gain)
        if "head" in wanted:
            hidden, common = (hidden, None) if gain is None else against_gains(hidden, gain)
            left, right = (gradient, hidden) if self.transposed else (hidden, gradient)
            parts["head"] = unscaled(self._over_rows(left, right), common)
        if "bias" in wanted:
            parts["bias"] = unscaled(gradient.astype(self.dtype), gain).sum(rows)
        return parts
