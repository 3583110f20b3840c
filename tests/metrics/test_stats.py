"""RowStats."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Route
from helpers import (
    IGNORED,
    assert_close,
    assert_gradients_close,
    class_ids,
    dense_targets,
    expect,
    head_inputs,
    normal,
    split_arrays,
    traced_options,
    uniform,
)

import jaxloss
from jaxloss.selfcheck import reference

_STATS_OPTIONS = {"weights", "where", "num_classes", "softcap", "temperature"}


def assert_stats_right(stats, logits, labels, **options):
    assert isinstance(stats, jaxloss.RowStats)
    relevant = {name: options[name] for name in options.keys() & _STATS_OPTIONS}
    expected = reference.row_stats(logits, labels, **relevant)
    valid = expected.pop("valid")
    chex.assert_shape(jax.tree.leaves(stats), valid.shape)
    np.testing.assert_array_equal(stats.valid, valid, strict=True)
    for name, values in expected.items():
        actual = np.asarray(getattr(stats, name))[valid]
        if name in ("prediction", "rank"):
            np.testing.assert_array_equal(actual, values[valid].astype(np.int32), name, strict=True)
        else:
            chex.assert_type(actual, np.float32)
            assert_close(actual, values[valid], scale=0, name=name)


def check_training_step(name, wrt, arguments, logits):
    """The loss, the gradients and the statistics of one pass are all right."""
    arrays, static = split_arrays(arguments)

    def loss(trained, arrays):
        return getattr(jaxloss, name)(**arrays | trained, **static, return_stats=True)

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (value, stats), gradients = step({key: arrays[key] for key in wrt}, arrays)
    expected, pull = expect(name, **arguments)
    assert_close(value, expected)
    assert_gradients_close(gradients, pull(1.0), arguments)
    assert_stats_right(stats, **arguments | {"logits": logits})


def tied_logits(shape, dtype=np.float32):
    """So few distinct values that the maximum and the label's logit occur in every tile."""
    return np.floor(uniform(0, shape, 0, 6)).astype(dtype)


@pytest.mark.smoke
def test_ties_go_to_the_lower_index_and_zero_weight_rows_are_scored(route):
    logits, labels = tied_logits((8, 2305)), class_ids(1, 8, 2100)
    logits[:, :3], logits[:, 2100:], logits[1, 2099], labels[1] = -np.inf, 50, 30, 2099
    labels[5] = IGNORED
    options = {"weights": np.float32([1, 0, 0, 2, 1, 1, 0, 0.5]), "num_classes": 2100}
    check_training_step(
        route.name, route.inputs, route.arguments(logits, labels, **options), logits
    )


@pytest.mark.parametrize("strategy", [None, "speed", "memory"])
def test_only_the_cap_and_the_temperature_change_the_statistics(strategy):
    route, logits = Route("xla", strategy), normal(0, (6, 11), jnp.bfloat16, scale=2.0)
    arguments = route.arguments(logits, class_ids(1, 6, 11), **traced_options((6,), 11))
    check_training_step(route.name, route.inputs, arguments, logits)


def test_rows_keep_their_places_in_a_head_that_skips_some():
    inputs = head_inputs((3, 700), 300, ignored=0.3)
    inputs["hidden"], inputs["head"] = np.round(inputs["hidden"]), np.round(4 * inputs["head"]) / 4
    inputs["weights"] = uniform(2, (3, 700)) > 1
    logits = inputs["hidden"] @ inputs["head"]
    _, stats = jaxloss.linear_cross_entropy(**inputs, return_stats=True)
    assert_stats_right(stats, logits, inputs["labels"], weights=inputs["weights"])


def test_the_label_of_a_dense_target_is_its_first_maximum(implementation):
    logits, targets = tied_logits((2, 3, 1300)), dense_targets(1, (2, 3, 1300))
    targets[0, 0, [1290, 700]] = targets[0, 1, [3, 1100]] = 0.5
    targets[1, 2] = 0
    where = (np.arange(1300) % 7 != 1).reshape(1, 1, -1)
    arguments = Route(implementation).arguments(logits, targets * where, where=where)
    check_training_step("cross_entropy", ["logits"], arguments, logits)


def test_another_class_axis():
    logits, labels = tied_logits((2, 3, 9)), class_ids(1, (2, 3), 9)
    _, stats = jaxloss.cross_entropy(np.moveaxis(logits, -1, 1), labels, axis=1, return_stats=True)
    assert_stats_right(stats, logits, labels)


USES = {
    "focal loss": lambda loss, s: (-(jnp.expm1(s.log_prob) ** 2) * s.log_prob).sum(),
    "z-loss": lambda loss, s: loss + 0.1 * (s.logsumexp**2).sum(),
    "entropy bonus": lambda loss, s: loss - s.entropy.sum() + (s.loss**2).sum(),
}


@pytest.mark.parametrize("use", USES)
def test_losses_built_on_statistics_have_their_true_gradients(use, route):
    logits, labels = normal(0, (5, 2305), scale=2.0), class_ids(1, 5, 2305)
    arrays, static = split_arrays(route.arguments(logits, labels, temperature=np.float32(0.7)))

    def ours(moving):
        function = getattr(jaxloss, route.name)
        return USES[use](*function(**arrays | moving, **static, return_stats=True))

    def plain(logits, temperature):
        log_p = jax.nn.log_softmax(logits / temperature)
        own, entropy = log_p[np.arange(5), labels], -(jnp.exp(log_p) * log_p).sum(-1)
        logsumexp = jax.nn.logsumexp(logits / temperature, -1)
        return USES[use](-own.mean(), jaxloss.RowStats(-own, 1, own, logsumexp, entropy, 0, 0, 1))

    # The route's head has the gradient of the logits.
    name = "head" if route.strategy else "logits"
    found = jax.jit(jax.grad(ours))({key: arrays[key] for key in (name, "temperature")})
    with jax.enable_x64():
        expected = jax.grad(plain, (0, 1))(np.float64(logits), np.float64(arrays["temperature"]))
    assert_close(found[name], expected[0])
    assert_close(found["temperature"], expected[1])


@pytest.mark.parametrize("strategy", [None, "speed"])
@pytest.mark.parametrize("name", ["loss", "log_prob", "logsumexp", "entropy"])
def test_an_invalid_label_spoils_a_statistics_gradient(name, strategy):
    route = Route("xla", strategy)
    arguments = route.arguments(normal(0, (2, 3)), [0, 0]) | {"labels": jnp.array([0, 3])}

    def total(x):
        _, stats = getattr(jaxloss, route.name)(
            **arguments | {route.inputs[0]: x}, return_stats=True
        )
        return getattr(stats, name).sum()

    gradient = jax.grad(total)(arguments[route.inputs[0]])
    np.testing.assert_array_equal(np.isnan(gradient).any(-1), [False, True])


def test_a_tiny_entropy_has_an_accurate_gradient_where_a_shortcut_holds():
    logits, labels = np.zeros((64, 1024), np.float32), np.zeros(64, np.int32)
    logits[:, 5] = 30

    def entropy(logits):
        return jaxloss.cross_entropy(logits, labels, return_stats=True)[1].entropy.sum()

    expected = reference.statistics(logits, labels)[1]({"entropy": np.ones(64)})["logits"]
    np.testing.assert_allclose(jax.jit(jax.grad(entropy))(logits), expected, rtol=1e-3)


@pytest.mark.parametrize("strategy", [None, "speed"])
def test_a_spoiled_row_is_never_scored_as_correct(strategy):
    route, logits = Route("xla", strategy), np.float32([[np.nan] * 3, [3, 2, 1], [3, 2, 1]])
    arguments = route.arguments(logits, [0, 0, 0]) | {"labels": jnp.array([0, -1, 0])}
    _, stats = getattr(jaxloss, route.name)(**arguments, return_stats=True)
    np.testing.assert_array_equal(stats.valid & (stats.rank == 0), [False, False, True])
    assert np.isnan(stats.loss[0])
