"""What this machine's CPU can do."""

from functools import cache

import numpy as np


@cache
def emulates_bfloat16() -> bool:
    """Whether its bfloat16 matmuls are known to be slower than float32 ones.

    Those instructions came to x86 after the ones that NumPy groups as Ice Lake's.
    """
    return "AVX512_ICL" in np.show_config(mode="dicts")["SIMD Extensions"].get("not found", ())
