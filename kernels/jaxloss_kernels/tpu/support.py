"""Which chip the kernel is planned for, and which calls it can take."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

# Rows and columns are counted in 32 bits, padding included. Their product is never formed.
_LONGEST_AXIS = 2**30


def target_chip() -> pltpu.TpuInfo:
    """The abstract or local TPU. Failing that a v5p, whose blocks also fit a v5e and a v6e."""
    if pltpu.is_tpu_device():
        return pltpu.get_tpu_info()
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5P, 2)


def refusal(logits: jax.ShapeDtypeStruct) -> str | None:
    """Why the kernel cannot take these `[rows, classes]` logits, or None if it can."""
    if logits.dtype == jnp.float16 and pltpu.is_tpu_device():
        return "a TPU kernel cannot load float16; use bfloat16 or float32"
    if logits.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
        return f"the TPU kernels take bfloat16 and float32, not {logits.dtype}"
    if any(map(jax.export.is_symbolic_dim, logits.shape)):
        return f"the TPU kernels need a fixed shape, not {logits.shape}"
    if max(logits.shape) > _LONGEST_AXIS:
        return f"the TPU kernels take at most 2**30 rows of 2**30 classes, not {logits.shape}"
    return None
