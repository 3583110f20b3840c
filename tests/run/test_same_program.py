"""Every process lowers a call to the same program, as the compilation cache needs."""

import os
import subprocess
import sys

LOWER = """
import jax, jax.numpy as jnp, jaxloss

def loss(hidden, head, bias, temperature, labels):
    total = jaxloss.linear_cross_entropy(hidden, head, labels, bias=bias, temperature=temperature)
    return total + jaxloss.linear_log_probs(hidden, head, labels, bias=bias).sum()

for dtype, rows in ("float32", 2000), ("bfloat16", 8):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, 8), (8, 5000), (5000,), ())]
    print(jax.jit(jax.grad(loss, range(4))).lower(*arrays, jnp.zeros(rows, int)).as_text())
"""


def test_the_order_of_sets_does_not_show():
    programs = {
        subprocess.check_output(
            [sys.executable, "-c", LOWER], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(programs) == 1
