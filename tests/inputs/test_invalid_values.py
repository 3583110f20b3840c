"""An invalid value raises if it is on the host, and gives NaN if it is a JAX array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Route
from helpers import (
    IGNORED,
    assert_close,
    expect,
    head_inputs,
    logits_inputs,
    teacher_inputs,
    value_and_gradients,
)
from row_functions import curved

import jaxloss

LOGITS, LABELS = logits_inputs().values()
INVALID_OPTIONS = [
    ("label_smoothing", -0.1),
    ("label_smoothing", 1.5),
    ("label_smoothing", np.nan),
    ("temperature", 0.0),
    ("temperature", -1.0),
    ("softcap", 0.0),
    ("softcap", -3.0),
]
CALLS = {
    "cross_entropy": logits_inputs(),
    "linear_cross_entropy": head_inputs(),
    "log_probs": logits_inputs(),
    "linear_log_probs": head_inputs(),
    "linear_row_loss": head_inputs() | {"function": curved, "data": np.ones(6, np.float32)},
    "distillation_loss": logits_inputs() | {"teacher_logits": LOGITS[::-1]},
    "linear_distillation_loss": head_inputs() | teacher_inputs(),
    "nll_loss": {"log_probs": -np.abs(LOGITS), "labels": LABELS},
    "softmax_cross_entropy_with_integer_labels": logits_inputs(),
}
STUDENT = {"hidden": head_inputs()["hidden"], "head": head_inputs()["head"]}
SHAPED_CALLS = [
    ("linear_log_probs", head_inputs(), "temperature"),
    ("linear_log_probs", head_inputs(), "softcap"),
    ("distillation_loss", {"logits": LOGITS, "teacher_logits": LOGITS[::-1]}, "temperature"),
    ("linear_distillation_loss", STUDENT | teacher_inputs(), "softcap"),
    ("linear_distillation_loss", STUDENT | teacher_inputs(), "teacher_softcap"),
]
both_entries = pytest.mark.parametrize("route", [Route(), Route("xla", "speed")], ids=str)


def assert_nan_in_rows(rows, loss, gradient):
    """These rows are NaN throughout, and the others are finite."""
    spoiled = np.isin(np.arange(len(loss)), rows)
    for result in (np.asarray(loss), np.asarray(gradient)):
        assert np.isnan(result[spoiled]).all()
        assert np.isfinite(result[~spoiled]).all()


@pytest.mark.smoke
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("label", [-1, 11, 2**32, 2**32 - 100])
def test_a_host_label_out_of_range_raises_even_if_it_would_wrap_into_it(name, label):
    with pytest.raises(ValueError, match=f"labels.*{label}"):
        getattr(jaxloss, name)(**CALLS[name] | {"labels": np.array([0, 1, label, 3, 4, 5])})


@both_entries
@pytest.mark.parametrize(
    ("label", "options"), [(9, {"num_classes": 9}), (-100, {"ignore_index": None})]
)
def test_options_decide_which_host_labels_are_valid(route, label, options):
    with pytest.raises(ValueError, match="labels"):
        getattr(jaxloss, route.name)(**route.arguments(LOGITS, [label] * 6, **options))


@pytest.mark.smoke
@both_entries
@pytest.mark.parametrize(("option", "value"), INVALID_OPTIONS)
def test_an_invalid_host_option_raises(route, option, value):
    for host_value in (value, np.float32(value)):
        with pytest.raises(ValueError, match=option):
            getattr(jaxloss, route.name)(**route.arguments(LOGITS, LABELS, **{option: host_value}))


def test_host_values_are_checked_under_jit_too():
    with pytest.raises(ValueError, match="labels"):
        jax.jit(lambda logits: jaxloss.cross_entropy(logits, LABELS + 11))(LOGITS)


def test_a_negative_host_target_raises():
    with pytest.raises(ValueError, match="labels"):
        jaxloss.cross_entropy(LOGITS[0, :3], np.array([0.5, -0.1, 0.6]))


@both_entries
@pytest.mark.parametrize(("option", "size"), [("weights", 6), ("class_weights", 11)])
def test_negative_weights_in_a_mean(route, option, size):
    weights = np.ones(size, np.float32)
    weights[0 if option == "weights" else LABELS[0]] = -0.5
    with pytest.raises(ValueError, match=option):
        getattr(jaxloss, route.name)(**route.arguments(LOGITS, LABELS, **{option: weights}))
    loss, gradients = route.run(LOGITS, LABELS, **{option: weights})
    assert np.isnan(loss)
    assert np.isnan(gradients[route.inputs[0]][0]).all()


def test_a_traced_label_out_of_range_spoils_its_row(route):
    labels = np.int32([-1, 3, 9, 11, np.iinfo(np.int32).min, 0])
    loss, gradients = route.run(LOGITS, labels, num_classes=9, reduction="none")
    assert_nan_in_rows(
        [0, 2, 3, 4], loss, gradients[route.inputs[0]][:, : 6 if route.strategy else 9]
    )


def test_wide_traced_labels_do_not_wrap(x64):
    for labels in (
        np.uint32([2**32 - 100, 1]),
        np.int64([2**32 + 1, 1]),
        np.int64([2**32 - 100, 1]),
    ):
        loss = jaxloss.cross_entropy(LOGITS[:2], jnp.asarray(labels), reduction="none")
        np.testing.assert_array_equal(np.isnan(loss), [True, False])


@pytest.mark.parametrize("name", CALLS)
def test_a_concrete_jax_array_is_not_waited_for(name):
    labels = jnp.asarray(LABELS + 11)
    assert np.isnan(getattr(jaxloss, name)(**CALLS[name] | {"labels": labels})).all()


@both_entries
@pytest.mark.parametrize("option", ["label_smoothing", "temperature", "softcap"])
def test_an_invalid_traced_option_spoils_every_counted_row(route, option):
    labels = np.where(np.arange(6) == 2, -100, LABELS)
    arguments = route.arguments(LOGITS, labels, reduction="none")

    @jax.jit
    def run(value):
        def losses(first):
            changed = {route.inputs[0]: first, option: value}
            return getattr(jaxloss, route.name)(**arguments | changed)

        loss, pull = jax.vjp(losses, arguments[route.inputs[0]])
        return loss, *pull(jnp.ones(6))

    for value in (value for name, value in INVALID_OPTIONS if name == option):
        assert_nan_in_rows([0, 1, 3, 4, 5], *run(value))


@pytest.mark.parametrize(("name", "arguments", "option"), SHAPED_CALLS)
def test_the_other_functions_check_their_options(name, arguments, option):
    function = getattr(jaxloss, name)
    with pytest.raises(ValueError, match=option):
        function(**arguments, **{option: -1.0})
    assert np.isnan(function(**arguments, **{option: jnp.float32(-1)})).all()


def test_a_negative_traced_target_spoils_its_row(implementation):
    targets = np.float32([[0.5, -0.1, 0.6], [0, 1, 0], [1, -1, 0], [0, np.nan, 0]])
    logits, targets = logits_inputs((4,), 1300)["logits"], np.pad(targets, [(0, 0), (1297, 0)])
    loss, gradients = Route(implementation).run(logits, targets, reduction="none")
    assert_nan_in_rows([0, 2, 3], loss, gradients["logits"])


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=["plain", "capped"])
def test_nan_or_infinity_in_a_counted_row_gives_nan(options, implementation):
    logits, labels = logits_inputs((5,), 1300)["logits"], np.int32([7, 7, 7, 7, 7])
    logits[[0, 1, 2, 3], [7, 1299, 7, 1299]] = np.nan, np.nan, np.inf, np.inf
    options = options | {"reduction": "none"}
    loss, gradients = Route(implementation).run(logits, labels, **options)
    assert_nan_in_rows([0, 1, 2, 3], loss, gradients["logits"])
    assert_close(loss, expect("cross_entropy", logits=logits, labels=labels, **options)[0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_or_infinity_in_the_bias_gives_nan(bad):
    bias = np.where(np.arange(11) == 10, bad, 0).astype(np.float32)
    assert np.isnan(
        jaxloss.linear_cross_entropy(**head_inputs(), bias=bias, reduction="none")
    ).all()


def test_a_nan_weight_is_not_taken_for_zero():
    weights = jnp.ones(6).at[1].set(np.nan)
    assert np.isnan(jaxloss.cross_entropy(LOGITS, LABELS, weights=weights))


def test_a_negative_class_weight_is_loud_under_a_soft_target_too():
    logits, targets = jnp.zeros((1, 2)), jnp.array([[0.9, 0.1]])
    assert jnp.isnan(jaxloss.cross_entropy(logits, targets, class_weights=jnp.array([1.0, -1.0])))


def best_log_probs(**arguments):
    return jaxloss.linear_top_k(**arguments, k=2)[0]


def per_row(name):
    """A function with a result for each row, its arguments, and the name of the first."""
    if name == "linear_top_k":
        return best_log_probs, STUDENT, "hidden"
    arguments = CALLS[name] | ({} if name.endswith("log_probs") else {"reduction": "none"})
    return getattr(jaxloss, name), arguments, next(iter(arguments))


@pytest.mark.parametrize("name", ["log_probs", "linear_row_loss"])
def test_one_invalid_id_among_several(name):
    function, arguments, first = per_row(name)
    for invalid in (-1, 9, np.iinfo(np.int32).max):
        labels = np.int32([[0, 1], [2, invalid], [invalid, IGNORED]] + [[IGNORED, 3]] * 3)
        changed = arguments | {"labels": labels, "num_classes": 9}
        with pytest.raises(ValueError, match=f"labels.*{invalid}"):
            function(**changed)
        value, gradients, _ = value_and_gradients(function, [first], changed)
        assert_nan_in_rows([1, 2], np.reshape(value, (6, -1)).sum(-1), gradients[first][:, :8])


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_top_k"])
def test_an_excluded_id_past_the_classes(name):
    function, arguments, first = per_row(name)
    for invalid in (11, np.iinfo(np.int32).max):
        exclude = np.where(np.arange(12).reshape(6, 2) == 3, invalid, -7).astype(np.int32)
        with pytest.raises(ValueError, match=f"exclude.*{invalid}"):
            function(**arguments, exclude=exclude)
        value, gradients, _ = value_and_gradients(
            function, [first], arguments | {"exclude": exclude}
        )
        assert_nan_in_rows([1], value, gradients[first])


@pytest.mark.parametrize(
    ("name", "option", "invalid"),
    [
        ("cross_entropy", "label_smoothing", 1.5),
        ("cross_entropy", "z_loss", np.inf),
        ("linear_top_k", "temperature", -1),
        ("distillation_loss", "label_weight", np.inf),
    ],
)
def test_an_invalid_option_of_one_row(name, option, invalid):
    function, arguments, first = per_row(name)
    arguments = arguments | {option: np.float32([0.5, 1, invalid, 1, 0.5, 1])}
    with pytest.raises(ValueError, match=option):
        function(**arguments)
    value, gradients, _ = value_and_gradients(function, [first], arguments)
    assert_nan_in_rows([2], value, gradients[first])


@pytest.mark.parametrize("dropped", ["labels", "weights"])
@pytest.mark.parametrize("option", ["temperature", "exclude"])
def test_a_dropped_row_may_hold_an_invalid_host_value(option, dropped):
    kept = np.arange(6) != 2
    arguments = head_inputs() | {
        dropped: kept if dropped == "weights" else np.where(kept, LABELS, IGNORED)
    }
    arguments[option] = (
        np.float32(kept) if option == "temperature" else np.where(kept, -1, 11)[:, None]
    )
    expected, _ = expect("linear_cross_entropy", **arguments)
    assert_close(jaxloss.linear_cross_entropy(**arguments), expected)


def test_a_traced_num_classes_past_a_narrower_teacher_gives_nan():
    assert np.isnan(jaxloss.distillation_loss(LOGITS, LOGITS[:, :9], num_classes=jnp.int32(10)))
