"""What this machine's CPU can do."""

from functools import cache
from typing import Any

import numpy as np


@cache
def _features() -> dict[str, Any]:
    return dict(np.show_config(mode="dicts")["SIMD Extensions"])


def emulates_bfloat16() -> bool:
    """Whether its bfloat16 matmuls are known to be slower than float32 ones.

    Those instructions came to x86 after the ones that NumPy groups as Ice Lake's.
    """
    return "AVX512_ICL" in _features().get("not found", ())


def has_avx512() -> bool:
    return "X86_V4" in _features().get("found", ())
