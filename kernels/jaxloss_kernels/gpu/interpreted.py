"""`Threads` in the Pallas GPU interpreter, which cannot run PTX.

A whole team runs as one array program: a scalar has the shape `[threads, 1, 1]` and a tile
`[threads, runs, length]`. The interpreter checks each team's rows for bounds and for races with
other teams. It cannot see single threads, so their accesses are checked here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxloss_kernels.gpu.plan import ThreadPlan, ceil_div
from jaxloss_kernels.gpu.threads import WARP, Flag, Reducer, Ref, Span
from jaxloss_kernels.tiles import lowest

_FAULTS = ("an access out of bounds", "a misaligned access", "a race between threads")
_NOBODY = -1


def empty_ledger(plan: ThreadPlan, rows: int, classes: int) -> Array:
    """For each team, the thread that owns each of its elements and then a flag for each fault."""
    elements = min(rows, plan.rows_per_team) * classes
    return jnp.full((ceil_div(rows, plan.rows_per_team), elements + len(_FAULTS)), _NOBODY, "int32")


def raise_faults(ledger: np.ndarray) -> None:
    flags = np.asarray(ledger)[:, -len(_FAULTS) :].max(0)
    found = [fault for fault, flag in zip(_FAULTS, flags, strict=True) if flag != _NOBODY]
    if found:
        raise RuntimeError(f"the GPU kernel made {' and '.join(found)}")


@dataclass(frozen=True)
class InterpretedThreads:
    """See `Threads` for what each method does.

    Nothing orders two threads' accesses to global memory, so an element of `result`, which may
    also be an operand, must be touched by one thread only. `ledger` records which.
    """

    plan: ThreadPlan
    result: Ref | None = None
    ledger: Ref | None = None

    def shelf_type(self, dtype: DTypeLike) -> Any:
        plan = self.plan
        return plgpu.SMEM((plan.steps, plan.team, plan.runs, plan.length), dtype)

    def board_type(self, scalars: int) -> Any:
        return None

    def position(self) -> tuple[Array, Array]:
        return lax.axis_index("team"), lax.broadcasted_iota(jnp.int32, (self.plan.team, 1, 1), 0)

    def _scalar(self, value: Any) -> Array:
        return jnp.broadcast_to(value, (self.plan.team, 1, 1))

    def _by_run(self, scalars: Sequence[Any]) -> Array:
        return jnp.concatenate([self._scalar(scalar) for scalar in scalars], axis=1)

    def _tile(self, span: Span, value: Array) -> Array:
        return jnp.broadcast_to(value, (self.plan.team, len(span.starts), span.length))

    def _in_window(self, ref: Ref, access: Callable[[Any, int], Any]) -> Any:
        """`access(rows, missing)` on the team's rows, of which the last team may miss some."""
        rows, height = ref.shape[0], self.plan.rows_per_team
        if rows <= height:
            return access(..., 0)
        first, rest = self.position()[0] * height, rows % height
        if not rest:
            return access(pl.ds(first, height), 0)
        return lax.cond(
            first + height <= rows,
            lambda: access(pl.ds(first, height), 0),
            lambda: access(pl.ds(first, rest), height - rest),
        )

    def _window(self, ref: Ref) -> Array:
        return self._in_window(
            ref, lambda rows, missing: jnp.pad(ref[rows], ((0, missing), (0, 0)))
        )

    def _indices(self, ref: Ref, span: Span, aligned: bool) -> Array:
        """Flat indices into the window, past its end for inactive runs. Records any fault."""
        assert self.ledger is not None
        (rows, columns), height = ref.shape, self.plan.rows_per_team
        team, thread = self.position()
        row = span.row - (team * height if rows > 1 else 0)
        starts, active = self._by_run(span.starts), self._by_run(span.active)
        indices = jnp.where(active, row * columns + starts + self.places(span), height * columns)
        outside = (row < 0) | (row >= height) | (span.row >= rows)
        outside |= (starts < 0) | (starts + span.length > columns)
        misaligned = aligned & ((span.row * columns + starts) & (span.length - 1) != 0)
        owners, flags = jnp.split(self.ledger[team], [-len(_FAULTS) % self.ledger.shape[1]])
        raced: Flag = False
        if ref is self.result:
            before = owners.at[indices].get(mode="clip")
            owners = owners.at[indices].set(self._tile(span, thread), mode="drop")
            after = owners.at[indices].get(mode="clip")
            raced = (before != _NOBODY) & (before != thread) | (after != thread)
        found = jnp.stack([jnp.any(active & fault) for fault in (outside, misaligned, raced)])
        self.ledger[team] = jnp.concatenate([owners, jnp.where(found, 0, flags)])
        return indices

    def load(self, ref: Ref, span: Span, aligned: bool = True) -> Array:
        # Inactive runs read as NaN, which shows if they are ever used.
        return self._window(ref).ravel().at[self._indices(ref, span, aligned)].get(mode="fill")

    def store(self, ref: Ref, span: Span, tile: Array) -> None:
        old = self._window(ref)
        elements = old.ravel().at[self._indices(ref, span, True)]
        new = elements.set(self._tile(span, tile), mode="drop").reshape(old.shape)

        def put(rows: Any, missing: int) -> None:
            ref[rows] = new[: len(new) - missing]

        self._in_window(ref, put)

    def prefetch(self, ref: Ref, span: Span, shelf: Ref, step: Array) -> None:
        shelf[step] = self.load(ref, span)

    def await_prefetches(self) -> None:
        """Copies here finish at once."""

    def recall(self, ref: Ref, shelf: Ref, step: Array) -> Array:
        return shelf[step]

    def spread(self, span: Span, scalars: Sequence[Array]) -> Array:
        return self._tile(span, self._by_run(scalars))

    def places(self, span: Span) -> Array:
        return self._tile(span, lax.iota(jnp.int32, span.length))

    def reduce(self, reduction: Reducer, span: Span, tile: Array) -> Array:
        tile, active = self._tile(span, tile), self._by_run(span.active)
        if reduction == "max":
            return jnp.where(active, tile, lowest(tile.dtype)).max((1, 2), keepdims=True)
        return jnp.where(active, tile, 0).sum((1, 2), tile.dtype, keepdims=True)

    def shuffle(self, scalar: Array, distance: int) -> Array:
        return jnp.flip(scalar.reshape(-1, 2, distance), 1).reshape(-1, 1, 1)

    def exchange(self, scalars: list[Array], board: Ref) -> list[list[Array]]:
        warps = self.plan.warps_per_row
        thread = self.position()[1].ravel()
        source = (thread // WARP & -warps) + (thread % WARP & (warps - 1))
        return [[x[(source + first) * WARP] for x in scalars] for first in range(0, warps, WARP)]

    def exp(self, x: Array) -> Array:
        return jnp.exp2(x * np.float32(np.log2(np.e)))
