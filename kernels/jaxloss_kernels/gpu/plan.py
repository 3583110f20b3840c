"""How rows are dealt out to threads."""

import math
from typing import NamedTuple

from jaxloss_kernels.gpu.threads import WARP, WARPGROUP

_ACCESS_BYTES = 16
_STEP_ELEMENTS = 32
_OPERATION_LIMITS = (16, 64)  # past each, a step takes half as many elements
_MOST_CLUSTER_BLOCKS = 8  # the portable limit
_BLOCK = 256
_BUSY_BLOCKS = 256  # about two on each multiprocessor
# Three such blocks fit on a Hopper multiprocessor, so one loads while another computes.
_SHELF_BYTES = 72 * 1024


class ThreadPlan(NamedTuple):
    """A team of `blocks` thread blocks takes one row or several, with `lanes` threads to each.

    In each of `steps` steps a thread takes `runs` runs of `length` elements.
    """

    lanes: int
    length: int
    runs: int
    steps: int = 1
    block: int = WARPGROUP
    blocks: int = 1
    alignment: int = 1  # a row's first step starts at a multiple of this in the flat array
    shelved: bool = False  # whether the row waits in shared memory between fold and write

    @property
    def team(self) -> int:
        return self.block * self.blocks

    @property
    def rows_per_team(self) -> int:
        return self.team // self.lanes

    @property
    def warps_per_row(self) -> int:
        return self.lanes // WARP


class ThreadWork(NamedTuple):
    """All that a plan depends on."""

    rows: int
    classes: int
    read_sizes: tuple[int, ...]  # bytes per element of each full-sized operand
    write_size: int  # 0 if nothing is written
    folds: bool
    operations: int  # on each element
    has_clusters: bool


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def plan_threads(work: ThreadWork) -> ThreadPlan:
    """Keep a row in registers if it fits, else in shared memory, else read it twice."""
    length = alignment = _run_length(work)
    # A row that starts off a boundary reaches into runs that are partly its neighbours'.
    slack = alignment - math.gcd(work.classes, alignment)
    count = (work.classes + slack) // length
    most_runs = _most_runs(work, length)
    lanes = _power_of_two_from(ceil_div(count, most_runs))
    if lanes <= _BLOCK:
        block = max(lanes, WARPGROUP)
        return ThreadPlan(lanes, length, ceil_div(count, lanes), block=block, alignment=alignment)

    blocks, shelved = ceil_div(count, _BLOCK * most_runs), False  # enough for a single step
    if work.folds:
        most_blocks = _MOST_CLUSTER_BLOCKS if work.has_clusters else 1
        shelves = ceil_div(count * length * sum(work.read_sizes), _SHELF_BYTES)
        shelved = work.write_size > 0 and shelves <= most_blocks
        to_fill_device = min(blocks, ceil_div(_BUSY_BLOCKS, work.rows))
        # Also with nothing to shelve, so that a value has the same bits as beside its gradient.
        wanted = max(shelves, to_fill_device)
        blocks = min(_power_of_two_from(wanted), most_blocks)
    lanes = _BLOCK * blocks
    steps = ceil_div(count, lanes * most_runs)
    runs = ceil_div(count, lanes * steps)
    return ThreadPlan(lanes, length, runs, steps, _BLOCK, blocks, alignment, shelved and steps > 1)


def _most_runs(work: ThreadWork, length: int) -> int:
    """The compiler interleaves a step's elements, so long arithmetic has registers for few."""
    elements = _STEP_ELEMENTS
    for limit in _OPERATION_LIMITS:
        elements //= 2 if work.operations > limit else 1
    return min(elements // length, 8 if length == 1 else 4)


def _run_length(work: ThreadWork) -> int:
    widest = max(*work.read_sizes, work.write_size)
    length = _ACCESS_BYTES // widest
    if work.classes < 16 * length:
        # Odd ends would be much of so narrow a row: take shorter runs that divide it.
        length = math.gcd(length, work.classes)
    return length
