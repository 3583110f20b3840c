"""How large the fused head's tiles are."""

from typing import NamedTuple

from jaxloss_kernels.sizes import even_parts

# A float32 tile of this size stays in a CPU's last-level cache between the passes over it.
CPU_ROWS, CPU_CLASSES = 1024, 2048
# Below this hidden size a CPU makes a tile's logits again sooner than it stores and fetches them.
CPU_THIN_HEAD = 256
# An accelerator's matmuls reach their peak rate at about this many rows.
ACCELERATOR_ROWS = 4096
ACCELERATOR_LOGITS = 2**29  # held at once, unless memory is to be saved
ACCELERATOR_SMALL_TILE = 16384
# Chunks are the unit in which dropped rows are skipped, so even a small batch gets a few.
FEWEST_CHUNKS, SMALLEST_CHUNK = 8, 512


class Plan(NamedTuple):
    rows: int  # in a chunk
    classes: int  # in a tile
    keep: bool  # whether a chunk's logits are kept for its later passes, or made again


def plan_tiles(
    rows: int, hidden: int, classes: int, *, on_cpu: bool, strategy: str, frozen: bool
) -> Plan:
    """`frozen` says that the head's gradient is not being accumulated."""
    keep = strategy != "memory"
    if on_cpu:
        chunk, tile = CPU_ROWS, CPU_CLASSES
        keep &= strategy == "speed" or frozen or hidden >= CPU_THIN_HEAD
    elif keep:
        chunk, tile = min(ACCELERATOR_ROWS, max(ACCELERATOR_LOGITS // classes, 128)), classes
    else:
        chunk, tile = ACCELERATOR_ROWS, ACCELERATOR_SMALL_TILE
    if on_cpu:
        chunk = min(chunk, max(rows // FEWEST_CHUNKS, SMALLEST_CHUNK))
    return Plan(even_parts(rows, chunk, 16), even_parts(classes, tile, 128), keep)
