"""Every kind of derivative of seeded calls with hard rows, against the reference.

`JAXLOSS_DRAWS=10 pytest` draws ten times as many.
"""

import numpy as np
import pytest
from derivatives import check_derivative, drawn_mode
from hard_rows import LARGE, SMALL, drawn_form, hard_call, seeds
from layouts import BOTH, DATA, MODEL, Place


def check_draw(seed, sizes, calls=10, place=None, dtypes=(), **options):
    """One compiled program, on several sets of inputs."""
    form, compared = drawn_form(seed, sizes, *dtypes), 0
    if form.name == "nll_loss":
        options.pop("implementation", None)
    for call in range(calls):
        arguments, *vectors = hard_call(form, [seed, call])
        compared += check_derivative(
            form.name, drawn_mode(seed), arguments | options, *vectors, place
        )
    assert compared


@pytest.mark.parametrize("seed", seeds(0, 65))
def test_small_calls(seed):
    check_draw(seed, SMALL)


@pytest.mark.parametrize("seed", seeds(10_000, 11))
def test_large_calls(seed, each_tiling):
    check_draw(seed, LARGE, calls=5)


@pytest.mark.parametrize("seed", seeds(20_000, 13))
def test_calls_that_a_layout_pads(seed):
    check_draw(seed, SMALL, place=Place("parallelize", [BOTH, DATA, MODEL][seed % 3]))


@pytest.mark.parametrize("seed", seeds(30_000, 5))
def test_kernels(seed, interpreter):
    check_draw(seed, SMALL, calls=4, dtypes=[[np.float32]], implementation=interpreter)
