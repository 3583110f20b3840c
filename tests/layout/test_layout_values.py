"""Values and gradients on a mesh are those of one device."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, Route
from conftest import INTERPRETERS
from helpers import (
    IGNORED,
    assert_close,
    dense_targets,
    head_inputs,
    logits_inputs,
    normal,
    teacher_inputs,
    traced_options,
    uniform,
    without,
)
from jax import P
from layouts import BOTH, DATA, MODEL, PLACES, Place

import jaxloss
from jaxloss import MeshLayout

CUBE = (("a", 2), ("b", 2), ("c", 2))


def calls(rows, classes):
    """A call of each function, with most of its options: its name, `wrt` and arguments."""
    held, head = logits_inputs(rows, classes, ignored=0.3), head_inputs(rows, classes, ignored=0.3)
    head |= {"bias": normal(5, classes)}
    options, shape = traced_options(rows, classes), (*rows, classes)
    limit = {"num_classes": np.int32(classes - 1)}
    for inputs in (held, head):
        inputs["labels"] = np.minimum(inputs["labels"], classes - 2)
    mask = uniform(3, shape) > 0.7
    mask[..., 0] = True
    dense = {"logits": held["logits"], "labels": dense_targets(1, shape) * mask, "where": mask}
    teacher = {"logits": held["logits"], "teacher_logits": normal(4, shape)}
    heads = without(head, "labels") | teacher_inputs(rows, classes)
    heads |= {"teacher_head": heads["teacher_head"].T, "teacher_transpose_head": True}
    tied = head | {"head": head["head"].T, "transpose_head": True}
    mean = {"weights": options["weights"], "temperature": options["temperature"]}
    return {
        "softmax": ("softmax", None, {"x": held["logits"], "where": mask}),
        "log_softmax": ("log_softmax", None, {"x": held["logits"]}),
        "integer": ("cross_entropy", None, held | options | limit),
        "dense": ("cross_entropy", None, dense | options),
        "rows": ("cross_entropy", None, held | {"reduction": "none"}),
        "speed": ("linear_cross_entropy", None, head | options | limit),
        "memory": ("linear_cross_entropy", None, tied | {"strategy": "memory", "denominator": 7}),
        "frozen": ("linear_log_probs", ["hidden"], head),
        "entropy": ("linear_log_probs", None, head | {"return_entropy": True}),
        "distillation": ("distillation_loss", None, teacher | {"beta": 0.3}),
        "two heads": ("linear_distillation_loss", None, heads | mean | limit),
    }


EVEN, ODD = calls((6,), 12), calls((5,), 3)


@pytest.mark.parametrize(
    ("how", "call"),
    [
        pytest.param(how, call, marks=[pytest.mark.smoke] if smoke else [])
        for how, call in itertools.product(["explicit", "auto_unnamed", "shard_map"], EVEN)
        for smoke in [how == "explicit" and call in ("softmax", "integer", "speed")]
    ],
)
def test_every_function_in_two_dimensions(how, call):
    name, wrt, arguments = EVEN[call]
    Place(how).check(name, wrt, **arguments)


@pytest.mark.parametrize("call", ODD)
def test_parallelize_with_odd_rows_and_fewer_classes_than_shards(call):
    name, wrt, arguments = ODD[call]
    Place("parallelize").check(name, wrt, **arguments)


@pytest.mark.smoke
def test_auto_axes_take_sizes_that_they_do_not_divide():
    unsplit = (("hidden", P()), ("head", P()), ("labels", P()))
    Place("auto", specs=unsplit).check("linear_cross_entropy", **head_inputs((5,), 13))


@pytest.mark.parametrize(
    "place",
    [
        Place("auto", DATA),
        Place("shard_map", MODEL),
        Place("explicit", BOTH, (("data", 2), ("model", 1))),
        Place("explicit", MeshLayout(("c", "a"), "b"), CUBE),
        Place("shard_map", MeshLayout("b", ("c", "a")), CUBE),
        Place("auto", MeshLayout(P("a", "b"), "c"), CUBE),
        Place("auto_unnamed", MeshLayout(P("a", "b"), "c"), CUBE),
        Place("parallelize", MeshLayout(P(None, ("a", "b")), "c"), CUBE),
    ],
    ids=lambda place: f"{place}-{place.layout.batch}-{place.layout.classes}",
)
def test_layouts_of_sequences(place):
    arguments = head_inputs((4, 6), 12, ignored=0.3)
    place.check("linear_cross_entropy", **arguments, class_weights=uniform(0, 12))
    place.check("cross_entropy", **logits_inputs((4, 6), 12, ignored=0.3), reduction="none")


@pytest.mark.parametrize(
    ("how", "specs"),
    [
        ("explicit", {"head": P("data", "model")}),
        ("explicit", {"head": P(None, ("model", "data"))}),
        ("explicit", {"head": P(None, "data"), "labels": P()}),
        ("explicit", {"hidden": P("data", "model")}),
        ("auto", {"head": P("data", "model")}),
    ],
    ids=str,
)
def test_a_head_that_is_stored_split_further(how, specs):
    place = Place(how, specs=tuple(specs.items()))
    _, gradients = place.check("linear_cross_entropy", **head_inputs((6,), 16))
    if how == "explicit":
        assert all(gradients[n].sharding.spec == specs[n] for n in specs.keys() & gradients.keys())


@pytest.mark.parametrize("call", ["dense", "speed"])
def test_options_and_targets_get_their_gradients(call):
    name, _, arguments = ODD[call]
    wrt = [key for key, x in arguments.items() if x.dtype == np.float32]
    if call == "dense":
        arguments = without(arguments, "where") | {"labels": dense_targets(1, (5, 3))}
    Place("parallelize").check(name, wrt, **arguments)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float64])
def test_other_precisions(dtype, request):
    if dtype == np.float64:
        request.getfixturevalue("x64")
    Place("parallelize").check("cross_entropy", **logits_inputs((5,), 11, dtype))
    Place("explicit").check("linear_cross_entropy", **head_inputs((6,), 12, dtype))


@pytest.mark.parametrize("strategy", ["speed", "memory"])
def test_data_shards_that_skip_different_numbers_of_chunks(strategy):
    arguments = head_inputs((3, 1100), 6, features=4)
    arguments["labels"][0], arguments["labels"][1, ::3] = IGNORED, IGNORED
    arguments["hidden"][0] = np.nan
    place = Place("shard_map", BOTH, (("data", 3), ("model", 2)))
    place.check("linear_cross_entropy", **arguments, strategy=strategy)


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
def test_a_head_with_no_rows(how):
    Place(how).check("linear_cross_entropy", **head_inputs((0,), 12), bias=normal(0, 12))


def test_shards_wide_enough_for_tiles_and_the_cpus_own_passes(tiled):
    place = Place("parallelize", MODEL, (("model", 2),))
    place.check("linear_cross_entropy", **head_inputs((4,), 4301), label_smoothing=0.1)
    place.check("cross_entropy", **logits_inputs((4,), 4301), label_smoothing=0.1)


@pytest.mark.parametrize("implementation", INTERPRETERS)
@pytest.mark.parametrize(
    ("how", "call"),
    [("explicit", "log_softmax"), ("shard_map", "dense"), ("auto", "two heads")],
)
def test_kernels_run_on_each_shard(how, call, implementation):
    name, wrt, arguments = EVEN[call]
    place = Place(how, BOTH, (("data", 2), ("model", 2)))
    place.check(name, wrt, **arguments, implementation=implementation)


def _routes_of(case, number):
    """Plain XLA takes every case in each of its forms; the places and the kernels take turns."""
    strategies = [None] if case.is_dense else [None, "speed", "memory"]
    for turn, strategy in enumerate(strategies):
        yield pytest.param(case, PLACES[(number + 2 * turn) % len(PLACES)], Route("xla", strategy))
    if case.logits.size < 1000:
        route = Route(INTERPRETERS[number % 2], strategies[number % len(strategies)])
        yield pytest.param(case, "shard_map", route)


@pytest.mark.parametrize(
    ("case", "how", "route"),
    [each for number, case in enumerate(CASES) for each in _routes_of(case, number)],
    ids=str,
)
def test_known_cases(case, how, route):
    rows, classes = case.logits.shape
    sizes = (("data", 1 if rows % 2 else 2), ("model", 2 if classes % 3 else 3))
    place = Place(how) if how == "parallelize" else Place(how, BOTH, sizes)
    arguments = route.arguments(case.logits, case.labels, **case.options)
    case.assert_right(*place.run(route.name, route.inputs, 1.0, **arguments))


@pytest.mark.parametrize("dense", [False, True], ids=["integer", "dense"])
def test_nll_loss(dense):
    arguments = logits_inputs((5,), 7, ignored=0.3)
    log_probs = np.asarray(jaxloss.log_softmax(arguments["logits"]))
    labels = dense_targets(0, (5, 7)) if dense else arguments["labels"]
    arguments = {"log_probs": log_probs, "labels": labels, "class_weights": uniform(0, 7)}
    value, gradients = Place("parallelize").run("nll_loss", ["log_probs"], **arguments)
    expected, expected_gradients = Place("auto_unnamed", MeshLayout(), (("one", 1),)).run(
        "nll_loss", ["log_probs"], **arguments
    )
    assert_close(value, expected)
    assert_close(gradients["log_probs"], expected_gradients["log_probs"])


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("explicit", "softmax_cross_entropy_with_integer_labels"),
        ("parallelize", "softmax_cross_entropy_with_integer_labels"),
        ("parallelize", "softmax_cross_entropy"),
    ],
)
def test_optaxs_names(how, name):
    arguments = logits_inputs((6,), 12) | {"where": np.arange(72).reshape(6, 12) >= 12}
    if "integer" not in name:
        arguments["labels"] = normal(1, (6, 12))
    losses = Place(how).call(getattr(jaxloss, name), **arguments)
    assert losses.sharding.shard_shape((6,)) == (3,)
    assert_close(losses, getattr(jaxloss, name)(**arguments))


@pytest.mark.parametrize("invalid", [{"labels": np.int32([0, 3])}, {"num_classes": np.int32(4)}])
def test_padding_makes_nothing_valid(invalid):
    arguments = logits_inputs((2,), 3) | invalid
    losses = Place("parallelize").call(jaxloss.cross_entropy, **arguments, reduction="none")
    assert np.isnan(losses).tolist() == ["num_classes" in invalid, True]
