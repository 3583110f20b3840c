"""The XLA back end's form for a GPU, run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, Route
from derivatives import check_derivative, drawn_mode
from hard_rows import SMALL, drawn_form, hard_call, seeds
from helpers import (
    IGNORED,
    assert_close,
    check,
    head_inputs,
    logits_inputs,
    normal,
    uniform,
    value_and_gradients,
)
from layouts import Place
from programs import shaped

import jaxloss

pytestmark = [
    pytest.mark.usefixtures("each_form"),
    pytest.mark.parametrize("each_form", ["for a GPU"], indirect=True),
]


def test_the_fixture_gives_one_read_and_no_barrier():
    text = jax.jit(jaxloss.cross_entropy).lower(*logits_inputs().values()).as_text()
    assert "optimization_barrier" not in text and ":2 = stablehlo.reduce(" in text


@pytest.mark.parametrize("case", [case for case in CASES if case.logits.size < 1000], ids=str)
def test_cases(case):
    for route in [Route()] + [Route("xla", "speed")] * (not case.is_dense):
        case.assert_right(*route.run(case.logits, case.labels, **case.options))


@pytest.mark.parametrize("seed", seeds(40_000, 22))
def test_hard_rows(seed):
    form, compared = drawn_form(seed, SMALL), 0
    for call in range(6):
        compared += check_derivative(form.name, drawn_mode(seed), *hard_call(form, [seed, call]))
    assert compared


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(3, 37), (3, 16_385)], ids=["one kernel", "two"])
def test_softmaxes(name, dtype, shape):
    x, where = normal(0, shape, dtype, 3.0), uniform(1, shape) > 0.7
    value, _ = check(name, x=x, where=where)
    assert_close(getattr(jaxloss, name)(x.T, 0, where.T).T, value)


def test_a_narrow_head_is_not_cut_into_chunks_that_launches_would_bound(monkeypatch):
    # The branch for states that are not finite has a loop of its own.
    monkeypatch.setattr("jaxloss_kernels.head.narrow.FEWEST_STATES_TO_BRANCH", 2**30)
    operands = shaped((65_536, 90)), shaped((90, 179)), shaped((65_536,), np.int32)
    step = jax.jit(jax.grad(jaxloss.linear_cross_entropy, (0, 1)))
    assert "stablehlo.while" not in step.lower(*operands).as_text()


@pytest.mark.parametrize("fewest", [0, 2**22], ids=["with a branch", "without"])
def test_a_narrow_head_keeps_out_what_dropped_rows_and_a_broken_head_hold(fewest, monkeypatch):
    monkeypatch.setattr("jaxloss_kernels.head.narrow.FEWEST_STATES_TO_BRANCH", fewest)
    jax.clear_caches()
    inputs = head_inputs((90,), 7, jnp.bfloat16, ignored=0.3, features=24)
    dropped = inputs["labels"] == IGNORED
    for held in 1.0, np.nan, -np.inf:
        inputs["hidden"][dropped, 5] = held
        check("linear_cross_entropy", **inputs)
    inputs["hidden"][dropped], inputs["head"][3, 4] = 1.0, np.nan
    _, gradients, _ = value_and_gradients(jaxloss.linear_cross_entropy, ["hidden", "head"], inputs)
    assert not gradients["hidden"][dropped].any() and jnp.isnan(gradients["hidden"][~dropped]).all()


@pytest.mark.parametrize("most_rows", [4096, 48], ids=["in one matmul", "in several"])
@pytest.mark.parametrize("place", [None, Place("auto_unnamed")], ids=str)
def test_a_held_gradient_of_several_chunks(place, most_rows, monkeypatch):
    monkeypatch.setattr("jaxloss_kernels.head.plan.ACCELERATOR_ROWS", 32)
    monkeypatch.setattr("jaxloss_kernels.head.plan.ACCELERATOR_FEWEST_LOGITS", 0)
    monkeypatch.setattr("jaxloss_kernels.head.ahead.ACCELERATOR_ROWS", most_rows)
    monkeypatch.setattr("jaxloss_kernels.head.ahead.ACCELERATOR_SMALL_TILE", 128)
    jax.clear_caches()
    inputs = head_inputs((2, 61), 260 if place else 301, jnp.bfloat16, ignored=0.3, features=128)
    inputs["hidden"][inputs["labels"] == IGNORED] = np.nan
    inputs |= {
        "bias": normal(5, inputs["head"].shape[1], jnp.bfloat16),
        "temperature": np.float32(2),
    }
    wrt = ["hidden", "head", "bias", "temperature"]
    (place.check if place else check)("linear_cross_entropy", wrt, **inputs)
