"""`linear_row_loss` beside the same function of unfused scores, which JAX differentiates."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivatives import MODES
from helpers import IGNORED, assert_close, assert_trees_close, cotangent_like, head_inputs, uniform
from row_losses import focal, policy_inputs, policy_loss, unfused

import jaxloss
from jaxloss._run.row_loss import MOST_KEPT_PROGRAMS

INPUTS = head_inputs((4, 3), ignored=0.3)
HIDDEN, HEAD, LABELS = INPUTS.values()
COUNTED = LABELS != IGNORED


def derivative(mode, row_loss, trained, fixed, **options):
    def function(trained, fixed):
        return policy_loss(row_loss, trained | fixed, **options)

    cotangent = cotangent_like(jax.eval_shape(function, trained, fixed))
    direction = cotangent_like(trained)
    return jax.jit(lambda x, y: MODES[mode](partial(function, fixed=y), x, direction, cotangent))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("reverse", "forward", "reverse over reverse")),
        ("reverse", {"strategy": "memory", "reduction": "none"}),
        ("reverse", {"has_aux": True, "reduction": "sum"}),
    ],
    ids=str,
)
def test_every_input_has_its_derivative_whatever_dropped_rows_hold(mode, options):
    trained, fixed = policy_inputs((21,), 13)
    expected = derivative(mode, unfused, trained, fixed, **options)(trained, fixed)
    ours = derivative(mode, jaxloss.linear_row_loss, trained, fixed, chunk_size=8, **options)
    dropped = (fixed["labels"] == IGNORED).all(-1)
    for name in "hidden", "shares", "temperature":
        trained[name][dropped] = np.nan
    assert_trees_close(ours(trained, fixed), expected, scale=10)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"denominator": 3}], ids=str)
def test_the_negated_log_probability_is_the_cross_entropy(options):
    def both(loss, hidden):
        return loss(hidden, HEAD, LABELS, weights=uniform(0, (4, 3)), softcap=3.0, **options).sum()

    step = jax.value_and_grad(both, 1)
    ours = partial(jaxloss.linear_row_loss, lambda scores, _: -scores.log_prob)
    assert_trees_close(step(ours, HIDDEN), step(jaxloss.linear_cross_entropy, HIDDEN))


def test_a_small_loss_keeps_its_accuracy():
    head = np.float32([[20, 0, 0]])
    step = jax.value_and_grad(partial(jaxloss.linear_row_loss, focal, labels=0), 1)
    loss, gradient = step(np.ones(1, np.float32), head)
    miss = 2 * np.exp(-20)
    assert_close(loss, miss**3, scale=0)
    assert_close(gradient, 3 * miss**3 * np.array([[-1, 0.5, 0.5]]), scale=0)


def test_aux_has_a_leaf_for_each_row_and_zeros_in_dropped_ones():
    def function(scores, data):
        noise = jax.random.uniform(data["key"], (2,))
        return -scores.log_prob, {"id": data["id"], "flag": ~data["flag"], "noise": noise}

    keys = jax.random.split(jax.random.key(0), (4, 3))
    ids, flags = np.arange(12, dtype=np.uint16).reshape(4, 3), np.eye(4, 3, dtype=bool)
    data = {"key": keys, "id": ids, "flag": flags}
    _, aux = jaxloss.linear_row_loss(function, *INPUTS.values(), data, has_aux=True, chunk_size=5)
    noise = jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, (2,))))(keys)
    expected = {"id": ids * COUNTED, "flag": ~flags & COUNTED, "noise": noise * COUNTED[..., None]}
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), aux, expected)


def test_integer_data_reaches_the_gradient_through_the_chunks():
    def step(counts):
        loss = partial(jaxloss.linear_row_loss, lambda s, n: -s.log_prob * n, chunk_size=5)
        return jax.grad(loss, 1)(HIDDEN, HEAD, LABELS, counts)

    counts = np.arange(12, dtype=np.uint16).reshape(4, 3)
    assert_close(step(counts), step(np.float32(counts)))


def test_a_row_that_is_masked_afterwards_adds_nothing():
    @jax.jit
    @partial(jax.grad, argnums=(0, 1, 2, 3))
    def step(hidden, head, scale, data):
        def function(scores, value):
            return jnp.sin(scale * value * scores.log_prob)

        losses = jaxloss.linear_row_loss(function, hidden, head, LABELS, data, reduction="none")
        return losses[1:].sum()

    hidden, data = HIDDEN.copy(), uniform(0, (4, 3))
    expected = step(hidden, HEAD, 0.5, data)
    hidden[0], data[0] = np.nan, np.nan
    assert COUNTED[0].any()
    assert_trees_close(step(hidden, HEAD, 0.5, data), expected)


def test_with_no_counted_row_all_is_zero():
    def loss(scale, hidden):
        def function(scores, value):
            return scale * jnp.log(value) * scores.log_prob

        return jaxloss.linear_row_loss(
            function, hidden, HEAD, LABELS * 0 + IGNORED, np.ones((4, 3))
        )

    found = jax.value_and_grad(loss, (0, 1))(2.0, HIDDEN * np.nan)
    assert not any(leaf.any() for leaf in jax.tree.leaves(found))


def test_an_invalid_label_is_loud():
    def function(scores, _):
        return scores.entropy, scores.logsumexp

    labels = jnp.array([0, 11, IGNORED])
    options = {"has_aux": True, "reduction": "none"}
    for result in jaxloss.linear_row_loss(function, HIDDEN[0], HEAD, labels, **options):
        assert jnp.isnan(result).tolist() == [False, True, False]


def test_a_rule_for_the_backward_pass_sees_the_true_cotangent():
    def loss(hidden):
        def function(scores, _):
            return -jaxloss.clip_gradient(scores.log_prob, 2.0)

        return 5 * jaxloss.linear_row_loss(function, hidden, HEAD, LABELS, reduction="sum")

    plain = jax.grad(jaxloss.linear_cross_entropy)(HIDDEN, HEAD, LABELS, reduction="sum")
    assert_close(jax.grad(loss)(HIDDEN), 2 * plain)


class TestEagerCalls:
    ROW = HIDDEN[0, 0], HEAD, 3

    @pytest.fixture
    def compilations(self, caplog):
        with jax.log_compiles():
            yield lambda: caplog.text.count("Compiling jit(row_loss)")

    def test_fresh_functions_that_compute_the_same_share_a_program(self, compilations):
        def loss(scale):
            def function(scores, _):
                return scale * jax.nn.relu(jnp.clip(-scores.log_prob, max=99))

            return jaxloss.linear_row_loss(function, *self.ROW)

        for scale in jnp.arange(1.0, 4):
            assert_close(loss(scale), scale * jaxloss.linear_cross_entropy(*self.ROW))
        assert compilations() == 1
        with jax.checking_leaks():
            jax.eval_shape(jax.grad(loss), 1.0)

    def test_a_changed_number_is_seen_in_a_function_and_in_its_rule(self):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, tangent: (x[0], slope * tangent[0]))

        def function(scores, _):
            return -scale * identity(scores.log_prob)

        plain = jax.grad(jaxloss.linear_cross_entropy)(*self.ROW)
        for scale, slope in (2.0, 1.0), (2.0, 3.0), (2.001, 3.0):
            found = jax.grad(jaxloss.linear_row_loss, 1)(function, *self.ROW)
            assert_close(found, scale * slope * plain)

    def test_old_programs_are_let_go(self):
        def traced(scale):
            def rule(x, tangent):
                return x[0], scale * tangent[0]

            identity = jax.custom_jvp(lambda x: x)
            identity.defjvp(rule)
            call = partial(jaxloss.linear_row_loss, lambda s, _: identity(s.log_prob), *self.ROW)
            jax.eval_shape(call)
            return weakref.ref(rule)

        references = [traced(float(scale)) for scale in range(MOST_KEPT_PROGRAMS + 4)]
        gc.collect()
        assert references[-1]() and not any(reference() for reference in references[:4])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda s, _: jnp.ones(2) * s.log_prob, {}, r"scalar loss, got shape \(2,\)"),
        (lambda s, _: (s.log_prob, s.entropy), {}, "pass has_aux=True"),
        (lambda s, _: s.log_prob, {"has_aux": True}, r"must return \(loss, aux\)"),
        (lambda s, _: None, {}, "scalar loss, got None"),
        (
            focal,
            {"data": {"a": np.ones(4)}},
            r"data\['a'\] must start with .* \(4, 3\), got \(4,\)",
        ),
        (focal, {"data": "text"}, "data must be an array of numbers"),
        (HIDDEN, {}, "function must be callable"),
    ],
)
def test_wrong_calls(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxloss.linear_row_loss(function, *INPUTS.values(), **options)
