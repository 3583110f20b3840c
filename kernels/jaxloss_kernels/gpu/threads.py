"""What the kernel asks of a thread: the contract between it, the hardware and the interpreter.

The kernel is written for one CUDA thread. Its values are of two kinds, which broadcast together:
a *scalar* is one number of the thread's own, and a *tile* holds the elements of one of its spans.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

Ref = Any
Flag = Array | bool
Reducer = Literal["max", "sum"]

WARP = 32
WARPGROUP = 128


class Span(NamedTuple):
    """The runs of `length` neighbouring elements that a thread handles at once.

    A run is one memory access, so its address must be a multiple of its size. Inactive runs are
    never accessed, and may lie outside the array.
    """

    row: Array | int
    starts: Sequence[Array | int]
    active: Sequence[Flag]
    length: int

    @property
    def size(self) -> int:
        return len(self.starts) * self.length


class Threads(Protocol):
    """The operations that Pallas, whose unit is 128 threads in step, has no words for."""

    def position(self) -> tuple[Array, Array]:
        """The index of this thread's team in the grid, and of this thread in its team."""

    def load(self, ref: Ref, span: Span, aligned: bool = True) -> Array:
        """A tile of a 2-D array. Without `aligned`, its elements are fetched one by one."""

    def store(self, ref: Ref, span: Span, tile: Array) -> None:
        """The reverse of `load`."""

    def prefetch(self, ref: Ref, span: Span, shelf: Ref, step: Array) -> None:
        """Start copying a tile to this thread's own part of shared memory."""

    def await_prefetches(self) -> None:
        """Wait for this thread's copies. No other thread reads them, so this is no barrier."""

    def recall(self, ref: Ref, shelf: Ref, step: Array) -> Array:
        """The tile that was prefetched from `ref` for `step`."""

    def spread(self, span: Span, scalars: Sequence[Array]) -> Array:
        """A tile in which each run is filled with its own scalar."""

    def places(self, span: Span) -> Array:
        """A tile of each element's index in its run."""

    def reduce(self, reduction: Reducer, span: Span, tile: Array) -> Array:
        """A scalar from the active runs of a tile."""

    def shuffle(self, scalar: Array, distance: int) -> Array:
        """The scalar of the thread in this warp whose index is this one's xor `distance`."""

    def exchange(self, scalars: list[Array], board: Ref) -> list[list[Array]]:
        """Give each warp of a team the scalars of all its warps: once per kernel, a barrier.

        Thread `i` of a warp gets those of warp `i`, `i + 32`... modulo the number of warps.
        """

    def exp(self, x: Array) -> Array:
        """Quick, and within a few float32 roundings of the exponential of a rounded `x`."""
