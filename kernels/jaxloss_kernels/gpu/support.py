"""Which calls the kernel can take, and on which it beats XLA."""

import math

import jax
import jax.numpy as jnp

_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32)
# Rows, columns and a row's bytes are counted in 32 bits; only their product takes 64.
_MOST_ROWS = 2**30
_MOST_CLASSES = 2**28

# Up to 16384 classes, XLA makes one kernel of a softmax, and fuses its neighbours into it.
_WINNING_WIDTHS = {
    "softmax": range(16385, 262145),
    "log_softmax": range(16385, 262145),
    "cross_entropy": range(1000, 262145),
}
_TIMED_SIZE = 2**27  # elements; far smaller calls are bound by the cost of a launch


def compute_capability() -> tuple[int, ...]:
    """The local GPU's, or Hopper's where there is none, which is what Mosaic then targets."""
    reported = getattr(jax.local_devices()[0], "compute_capability", "9.0")
    # An AMD card reports a name such as "gfx942".
    return tuple(map(int, reported.split("."))) if reported[0].isdigit() else (0, 0)


def refusal(logits: jax.ShapeDtypeStruct) -> str | None:
    """Why the kernel cannot take these `[*rows, classes]` logits, or None if it can."""
    *rows, classes = logits.shape
    if logits.dtype not in _DTYPES:
        return f"the GPU kernels take float16, bfloat16 and float32, not {logits.dtype}"
    if any(jax.export.is_symbolic_dim(size) for size in logits.shape):
        return f"the GPU kernels need a fixed shape, not {logits.shape}"
    if math.prod(rows) > _MOST_ROWS or classes > _MOST_CLASSES:
        return f"the GPU kernels take at most 2**30 rows of 2**28 classes, not {logits.shape}"
    if compute_capability() < (8, 0):
        return "the GPU kernels need an NVIDIA GPU of the Ampere generation or newer"
    return None


def is_faster(kind: str, logits: jax.ShapeDtypeStruct) -> bool:
    """Whether an H100 ran such calls on stored logits faster than XLA ran them or plain JAX's."""
    return logits.shape[-1] in _WINNING_WIDTHS.get(kind, ()) and logits.size >= _TIMED_SIZE
