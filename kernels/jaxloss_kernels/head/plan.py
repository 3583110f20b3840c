"""How large the fused head's tiles are."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax.export import is_symbolic_dim

from jaxloss_kernels.sizes import even_parts

# A float32 tile of this size stays in a CPU's last-level cache between the passes over it.
CPU_ROWS, CPU_CLASSES = 1024, 2048
# A chunk with no more logits than this stays there whole, and needs no tiles.
CPU_CACHED_LOGITS = 2**23
CPU_FEWEST_ROWS = 128  # in a chunk that has been made smaller for that
# With no more numbers in a narrow head, a chunk's matmuls do not pay for moving its rows.
CPU_SMALL_HEAD = 2**14
# With no more classes than this, summing the head's gradient in short blocks takes little room.
CPU_FEW_CLASSES = 512
# With fewer logits, a chunk's passes are too short to be shared among threads. So chunks are
# made longer, as long as this many are left to skip.
CPU_FEWEST_LOGITS, CPU_LONG_CHUNKS = 2**21, 16
# The most numbers in a bfloat16 operand that is copied to float32, where that is quicker.
CPU_MOST_WIDENED = 2**24
# With fewer classes, the copy takes longer than the matmul.
CPU_FEWEST_WIDENED = 32
# The most classes in a tile that is searched for its top k, and the fewest logits.
CPU_SEARCHED_CLASSES, CPU_SEARCHED_LOGITS = 65536, 2**19
# With a hidden state of fewer bytes, making logits again is quicker than storing them.
CPU_THIN_HEAD = 512
# An accelerator's matmuls reach their peak rate at about this many rows.
ACCELERATOR_ROWS = 4096
ACCELERATOR_LOGITS = 2**29  # held at once, unless memory is to be saved
ACCELERATOR_SMALL_TILE = 16384
# With fewer rows, a chunk's matmuls no longer hide its reads and writes of the head's size.
FEWEST_ROWS = {
    "value": 512,
    "top k": 512,
    "frozen head": 1024,
    "held logits": 1024,
    "gradients": 2048,
}
# With fewer logits, a chunk is bound by its launches.
ACCELERATOR_FEWEST_LOGITS = 2**26
# Chunks are the unit in which dropped rows are skipped, so even a small batch gets a few. Each one
# reads the head again, and adds to its gradient unless it is frozen.
FEWEST_CHUNKS, SMALLEST_CHUNK, SMALLEST_FROZEN_CHUNK = 7, 512, 256
# JAX's second derivatives hold about 17 arrays of a chunk's logits.
PLAIN_ROWS, PLAIN_LOGITS = 192, 2**18


Work = Literal["value", "top k", "frozen head", "held logits", "gradients"]


class TilePlan(NamedTuple):
    rows: int  # in a chunk
    classes: int  # in a tile
    keep: bool  # whether a chunk's logits are kept for its later passes, or made again


def plan_for_cpu(
    rows: int, features: int, itemsize: int, classes: int, strategy: str, work: Work
) -> TilePlan:
    """`itemsize` is that of the matmuls' operands."""
    keep, frozen, state_bytes = strategy != "memory", work == "frozen head", features * itemsize
    if keep and is_narrow(features, classes) and features * classes <= CPU_SMALL_HEAD:
        return TilePlan(rows, classes, keep=True)
    chunk = min(CPU_ROWS, max(-(-rows // FEWEST_CHUNKS), SMALLEST_CHUNK))
    if keep:
        chunk = max(chunk, min(CPU_FEWEST_LOGITS // classes, -(-rows // CPU_LONG_CHUNKS)))
    if (fitting := CPU_CACHED_LOGITS // classes // 16 * 16) >= max(2 * features, CPU_FEWEST_ROWS):
        # A thin head is cheap to read again, so smaller chunks beat tiles.
        chunk = min(chunk, fitting)
    # Tiles decide the order of a row's sum, so they must not depend on what is trained.
    cached = keep and even_parts(rows, chunk, 16) * classes <= CPU_CACHED_LOGITS
    if frozen and not cached:
        # The kept float32 logits then take less room than the head.
        chunk = min(chunk, max(state_bytes // 8, SMALLEST_FROZEN_CHUNK))
    keep &= cached or strategy == "speed" or frozen or state_bytes >= CPU_THIN_HEAD
    tile = classes if cached else even_parts(classes, CPU_CLASSES, 16)
    return TilePlan(even_parts(rows, chunk, 16), tile, keep)


def cpu_block(classes: int) -> int:
    """The most rows that one matmul adds up, as if a batch of one chunk had been cut."""
    return SMALLEST_CHUNK if classes <= CPU_FEW_CLASSES else CPU_ROWS


def is_narrow(features: int, classes: int) -> bool:
    """Whether moving the hidden states into chunks would take more room than it saves."""
    return classes <= features


def plan_for_accelerator(
    rows: int, features: int, classes: int, strategy: str, work: Work
) -> TilePlan:
    if strategy == "memory":
        tile = even_parts(classes, ACCELERATOR_SMALL_TILE, 128)
        return TilePlan(even_parts(rows, ACCELERATOR_ROWS, 16), tile, keep=False)
    if is_narrow(features, classes):
        return TilePlan(rows, classes, keep=True)
    # In bytes a class, the unfused formula takes 6 for each row, and so does a chunk. With what is
    # kept beside it, a chunk should stay within 0.7 of that formula.
    beside = {"held logits": 2 * rows, "gradients": 4 * features}.get(work, 0)
    room = 0 if work in ("value", "top k") else int(0.7 * rows - beside / 6)
    chunk = max(room, FEWEST_ROWS[work])
    chunk = min(chunk, ACCELERATOR_ROWS, max(ACCELERATOR_LOGITS // classes, 128))
    chunk = max(chunk, ACCELERATOR_FEWEST_LOGITS // classes)
    return TilePlan(even_parts(rows, chunk, 16), classes, keep=True)


def plan_for_cpu_search(rows: int, features: int, classes: int, widened: bool) -> TilePlan:
    """Each tile is searched, at a cost that grows slowly with its width, so tiles are wide.

    A head that is to be `widened` takes tiles that may be, and more rows to pay for the copy.
    """
    most = max(CPU_MOST_WIDENED // max(features, 1) // 128, 1) * 128
    tile = even_parts(
        classes, min(most, CPU_SEARCHED_CLASSES) if widened else CPU_SEARCHED_CLASSES, 128
    )
    chunk = max(CPU_SEARCHED_LOGITS // tile, SMALLEST_CHUNK if widened else SMALLEST_FROZEN_CHUNK)
    return TilePlan(even_parts(rows, chunk, 16), tile, keep=False)


def chunk_of(rows: int, most: int) -> int:
    return min(even_parts(rows, most, 16), most)


def plain_chunk(rows: int, classes: int) -> int:
    """The rows in a chunk of the form that JAX differentiates."""
    return even_parts(rows, max(PLAIN_ROWS, PLAIN_LOGITS // classes), 16)


def holds_logits(rows: int, features: int, operands: set[jnp.dtype]) -> bool:
    """Whether to hold the logits' gradient, as the head's would outgrow the unfused logits.

    A float32 head's gradient is summed where it ends up, so holding more would only add to it.
    Float16 would need each row's gain held too.
    """
    if operands != {jnp.dtype(jnp.bfloat16)} or is_symbolic_dim(rows):
        return False
    return 0 < rows <= features + features // 16
