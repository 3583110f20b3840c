"""The cases that other libraries get wrong, through logits and the fused head on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, INTEGER_CASES, Route
from helpers import assert_close

import jaxloss


@pytest.mark.parametrize("case", INTEGER_CASES, ids=str)
def test_integer_labels(case, route):
    case.assert_right(*route.run(case.logits, case.labels, **case.options))


@pytest.mark.parametrize("case", [case for case in CASES if case.is_dense], ids=str)
def test_dense_targets(case, implementation):
    case.assert_right(*Route(implementation).run(case.logits, case.labels, **case.options))


@pytest.mark.smoke
@pytest.mark.parametrize("case", [case for case in CASES if case.logits.size < 100], ids=str)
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
