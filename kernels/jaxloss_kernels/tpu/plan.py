"""How large the kernel's blocks and tiles are, given a core's vector memory (VMEM).

A block is what the pipeline copies between main memory and VMEM in one step of the grid. A tile is
the part of it that the arithmetic sees at once.
"""

from typing import NamedTuple

from jax.experimental.pallas import cdiv

from jaxloss_kernels.sizes import even_parts

SUBLANES, LANES = 8, 128  # of a 32-bit vector register
BUFFERS = 2  # the pipeline copies one block while the kernel works on another
# Mosaic unrolls a tile into registers, so its size bounds the code and what is spilled to VMEM.
TILE_ELEMENTS = 2**16
LIVE_TILES = 24  # 32-bit intermediate results that the budget has room for
# Beyond this, a longer copy only lengthens the first and last steps, which overlap with nothing.
STEP_BYTES = 4 * 2**20

Shape = tuple[int, int]


class BlockWork(NamedTuple):
    """What the size of a block depends on."""

    rows: int
    classes: int
    wide_sizes: tuple[int, ...]  # bytes per element, of the arrays with a class axis
    narrow_arrays: int  # those with a few 32-bit values per row, which are padded to `LANES`


class BlockPlan(NamedTuple):
    """Each size is a whole axis or a multiple of the registers', and tiles divide blocks."""

    grid: Shape
    block: Shape
    tile: Shape


def vmem_budget(capacity: int) -> int:
    """What the kernel may use of a core's VMEM. XLA keeps buffers of its own in the rest."""
    return capacity * 3 // 4


def plan_blocks(work: BlockWork, budget: int, whole_rows: bool) -> BlockPlan:
    """With `whole_rows`, a block spans the classes if the budget allows it at all."""
    step_limit = (budget - LIVE_TILES * TILE_ELEMENTS * 4) // BUFFERS
    step_target = min(STEP_BYTES, step_limit)
    # Narrow types are packed along the rows, so they fill a register with more of them.
    fewest_rows = SUBLANES * 4 // min(work.wide_sizes)
    element_bytes, narrow_bytes = sum(work.wide_sizes), work.narrow_arrays * LANES * 4

    tile_width = even_parts(work.classes, TILE_ELEMENTS // fewest_rows, LANES)
    padded_width = cdiv(tile_width, LANES) * LANES
    tiles_across = cdiv(work.classes, tile_width)

    def tiles_within(size: int) -> int:
        return (size // fewest_rows - narrow_bytes) // (padded_width * element_bytes)

    if not whole_rows or tiles_across > tiles_within(step_limit):
        tiles_across = even_parts(tiles_across, max(tiles_within(step_target), 1), 1)
    row_bytes = tiles_across * padded_width * element_bytes + narrow_bytes

    most_rows = max(step_target // row_bytes, fewest_rows)
    tallest_tile = min(TILE_ELEMENTS // padded_width, most_rows) // fewest_rows * fewest_rows
    tile_height = even_parts(work.rows, tallest_tile, fewest_rows)
    tiles_down = even_parts(cdiv(work.rows, tile_height), most_rows // tile_height, 1)

    block = (tiles_down * tile_height, tiles_across * tile_width)
    grid = (cdiv(work.rows, block[0]), cdiv(work.classes, block[1]))
    return BlockPlan(grid, block, (tile_height, tile_width))
