"""The cases that other libraries get wrong, through logits and the fused head on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, INTEGER_CASES, Route
from helpers import assert_close, value_and_gradients

import jaxloss

NARROW_CASES = [case for case in CASES if case.logits.size < 1000]


@pytest.mark.parametrize("case", INTEGER_CASES, ids=str)
def test_integer_labels(case, route):
    case.assert_right(*route.run(case.logits, case.labels, **case.options))


@pytest.mark.parametrize("case", [case for case in CASES if case.is_dense], ids=str)
def test_dense_targets(case, implementation):
    case.assert_right(*Route(implementation).run(case.logits, case.labels, **case.options))


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("case", "route"),
    [(case, Route()) for case in NARROW_CASES]
    + [(case, Route("xla", "speed")) for case in NARROW_CASES if not case.is_dense],
    ids=str,
)
def test_many_copies_of_the_rows_have_the_same_mean(case, route):
    """Large inputs take other paths than small ones."""
    # The head's gradient is a float32 sum over the rows, whose error grows with their number.
    copies = 2**11 if route.strategy else 2**15
    arguments, first = route.arguments(case.logits, case.labels, **case.options), route.inputs[0]
    for name in arguments.keys() & {first, "labels", "weights"}:
        arguments[name] = np.concatenate([arguments[name]] * copies)
    function = getattr(jaxloss, route.name)
    loss, gradients, _ = value_and_gradients(function, route.inputs, arguments, np.float32(1))
    gradients[first] = gradients[first][: len(case.logits)] * copies
    case.assert_right(loss, gradients)


@pytest.mark.parametrize("case", NARROW_CASES, ids=str)
def test_forward_mode(case):
    def loss(logits):
        value = jaxloss.cross_entropy(logits, jnp.asarray(case.labels), **case.options)
        return value, value

    gradient, value = jax.jit(jax.jacfwd(loss, has_aux=True))(case.logits)
    assert_close(value, case.loss, scale=0)
    assert_close(gradient, case.gradient, working=case.dtype, scale=0)


def test_labels_do_not_broadcast(route):
    with pytest.raises(ValueError, match="labels"):
        route.run(np.zeros((2, 3), np.float32), [0])
