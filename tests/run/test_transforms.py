"""Every function under JAX's transformations."""

from dataclasses import dataclass, replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_trees_close,
    class_ids,
    cotangent_like,
    dense_targets,
    expect,
    head_inputs,
    logits_inputs,
    normal,
    teacher_inputs,
    uniform,
    without,
)

import jaxloss


@dataclass(eq=False)
class Subject:
    """A call, seen as a scalar function of `parameters` and of a batch of data."""

    name: str
    parameters: dict
    data: dict
    options: dict

    def on(self, implementation):
        return replace(self, options=self.options | {"implementation": implementation})

    def __call__(self, parameters, data):
        value = getattr(jaxloss, self.name)(**parameters, **data, **self.options)
        return _pair(value, cotangent_like(value))

    def expected(self, parameters, data):
        value, pull = expect(self.name, **parameters, **data, **self.options)
        cotangent = cotangent_like(jax.tree.map(np.float32, value))
        gradients = pull(cotangent)
        return _pair(value, cotangent), {name: gradients[name] for name in parameters}

    def batches(self):
        """Three batches, each with its rows in another order."""
        return [{k: np.roll(x, shift, 0) for k, x in self.data.items()} for shift in range(3)]

    def expected_total(self):
        results = [self.expected(self.parameters, data) for data in self.batches()]
        return jax.tree.map(lambda *parts: sum(parts), *results)


def _pair(first, second):
    return sum(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), first, second)))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_matches(actual, expected):
    chex.assert_trees_all_equal_shapes(actual, expected)
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    assert_trees_close(actual, expected, scale=max(scale, 1.0))


_LOGITS = without(logits_inputs(), "labels")
_HEAD = without(head_inputs(), "labels") | {"bias": normal(3, 11)}
_LABELS = {"labels": np.int32([3, -100, 0, 9, -100, 3])}
_WEIGHTS = {"weights": np.float32([1, 2, 0, 0.5, 1, 1])}
_TEMPERATURE = {"temperature": np.float32(1.3)}
_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "num_classes": 10}
_TEACHER = teacher_inputs()
SUBJECTS = {
    "softmax": Subject(
        "softmax", {"x": normal(0, (6, 11))}, {"where": uniform(1, (6, 11)) > 0.7}, {}
    ),
    "log_softmax": Subject(
        "log_softmax", {"x": normal(0, (6, 11))}, {"where": np.ones((6, 1), bool)}, {}
    ),
    "logits": Subject("cross_entropy", _LOGITS | _TEMPERATURE, _LABELS | _WEIGHTS, _OPTIONS),
    "dense": Subject(
        "cross_entropy", _LOGITS | {"labels": dense_targets(2, (6, 11))}, _WEIGHTS, {}
    ),
    "speed": Subject(
        "linear_cross_entropy", _HEAD | _TEMPERATURE, _LABELS, _OPTIONS | {"strategy": "speed"}
    ),
    "memory": Subject("linear_cross_entropy", _HEAD | _WEIGHTS, _LABELS, {"strategy": "memory"}),
    "log_probs": Subject("linear_log_probs", _HEAD, _LABELS, {"return_entropy": True}),
    "distillation": Subject(
        "linear_distillation_loss",
        _HEAD,
        _WEIGHTS | {"teacher_hidden": _TEACHER["teacher_hidden"]},
        {"teacher_head": _TEACHER["teacher_head"], "beta": 0.3},
    ),
}
_SMOKE = {"logits", "speed"}


@pytest.fixture(
    params=[pytest.param(k, marks=[pytest.mark.smoke] * (k in _SMOKE)) for k in SUBJECTS]
)
def subject(request):
    return SUBJECTS[request.param]


def test_vmap_outside_grad(subject):
    scaled = [jax.tree.map(lambda x, s=s: x * s, subject.parameters) for s in (1, 0.5, 2)]
    mapped = jax.jit(jax.vmap(jax.value_and_grad(subject)))(stack(scaled), stack(subject.batches()))
    assert_matches(mapped, stack(map(subject.expected, scaled, subject.batches())))


def test_vmap_inside_grad(subject):
    def total(parameters, batches):
        return jax.vmap(subject, (None, 0))(parameters, batches).sum()

    result = jax.jit(jax.value_and_grad(total))(subject.parameters, stack(subject.batches()))
    assert_matches(result, subject.expected_total())


def scanned(loss, subject):
    def total(parameters, batches):
        return jax.lax.scan(lambda sum_, data: (sum_ + loss(parameters, data), None), 0.0, batches)[
            0
        ]

    return jax.jit(jax.value_and_grad(total))(subject.parameters, stack(subject.batches()))


def test_scan_inside_grad(subject):
    assert_matches(scanned(subject, subject), subject.expected_total())


def test_checkpoint(subject):
    result = jax.jit(jax.value_and_grad(jax.checkpoint(subject)))(subject.parameters, subject.data)
    assert_matches(result, subject.expected(subject.parameters, subject.data))


def test_jvp(subject):
    tangents = cotangent_like(subject.parameters)
    forward = jax.jit(lambda p, data: jax.jvp(lambda p: subject(p, data), (p,), (tangents,)))
    value, gradients = subject.expected(subject.parameters, subject.data)
    assert_matches(forward(subject.parameters, subject.data), (value, _pair(gradients, tangents)))


def expected_curvature(subject, direction, step=1e-6):
    """The Hessian times `direction`, by central differences of the reference's gradient."""

    def gradient(distance):
        point = {
            k: np.float64(x) + distance * np.float64(direction[k])
            for k, x in subject.parameters.items()
        }
        return subject.expected(point, subject.data)[1]

    return jax.tree.map(lambda a, b: (a - b) / (2 * step), gradient(step), gradient(-step))


def _direction(subject):
    """A weight of 0 stays put: the reference is not defined on its other side."""
    return jax.tree.map(
        lambda d, x: d * (x != 0), cotangent_like(subject.parameters), subject.parameters
    )


def test_hessian(subject):
    direction = _direction(subject)
    hessian = jax.jit(jax.hessian(subject))(subject.parameters, subject.data)
    product = {
        name: sum(jnp.tensordot(block, direction[k], direction[k].ndim) for k, block in row.items())
        for name, row in hessian.items()
    }
    assert_matches(product, expected_curvature(subject, direction))


def test_grad_of_grad(subject):
    direction = _direction(subject)
    twice = jax.grad(lambda parameters, data: _pair(jax.grad(subject)(parameters, data), direction))
    result = jax.jit(twice)(subject.parameters, subject.data)
    assert_matches(result, expected_curvature(subject, direction))


def test_export_with_its_gradient(subject):
    exported = jax.export.export(jax.jit(subject))(subject.parameters, subject.data)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    result = jax.jit(jax.value_and_grad(restored.call))(subject.parameters, subject.data)
    assert_matches(result, subject.expected(subject.parameters, subject.data))


@pytest.mark.parametrize("name", ["logits", "speed"])
def test_one_export_serves_every_platform(name):
    subject = SUBJECTS[name]
    export = jax.export.export(
        jax.jit(jax.value_and_grad(subject)), platforms=["cpu", "cuda", "tpu"]
    )
    result = export(subject.parameters, subject.data).call(subject.parameters, subject.data)
    assert_matches(result, subject.expected(subject.parameters, subject.data))


def test_export_with_a_symbolic_number_of_rows():
    specs = jax.export.symbolic_args_specs(tuple(logits_inputs().values()), ["rows, _", "rows"])
    exported = jax.export.export(jax.jit(jaxloss.cross_entropy))(*specs)
    inputs = logits_inputs((9,))
    assert_close(exported.call(*inputs.values()), expect("cross_entropy", **inputs)[0])


@pytest.mark.parametrize("options", [{}, {"num_classes": 9, "label_smoothing": 0.1}], ids=str)
def test_export_with_a_symbolic_number_of_classes(options):
    labels = class_ids(1, 6, 9)
    loss = partial(jaxloss.cross_entropy, labels=labels, return_stats=True, **options)
    specs = jax.export.symbolic_args_specs((normal(0, (6, 11)),), ["_, classes"])
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss, has_aux=True)))(*specs)
    logits = normal(0, (6, 14))
    (value, stats), gradient = exported.call(logits)
    expected, pull = expect("cross_entropy", logits=logits, labels=labels, **options)
    assert_matches((value, gradient), (expected, pull(1.0)["logits"]))
    np.testing.assert_array_equal(
        stats.prediction, logits[:, : options.get("num_classes")].argmax(1)
    )


@pytest.mark.parametrize("shapes", [["_, _", "_, v", "_"], ["_, h", "h, _", "_"]], ids=str)
def test_export_of_a_symbolic_head_says_why_not(shapes):
    specs = jax.export.symbolic_args_specs(tuple(head_inputs().values()), shapes)
    with pytest.raises(ValueError, match="head must have a fixed shape"):
        jax.export.export(jax.jit(jaxloss.linear_cross_entropy))(*specs)


@pytest.mark.parametrize("strategy", ["auto", "memory"])
def test_export_of_the_head_with_a_symbolic_number_of_rows(strategy):
    inputs = head_inputs((9,), 2305, np.float32, 0.3)
    specs = jax.export.symbolic_args_specs(tuple(inputs.values()), ["rows, _", "_, _", "rows"])
    step = jax.value_and_grad(partial(jaxloss.linear_cross_entropy, strategy=strategy), 1)
    loss, gradient = jax.export.export(jax.jit(step))(*specs).call(*inputs.values())
    expected, pull = expect("linear_cross_entropy", **inputs)
    assert_close(loss, expected)
    assert_close(gradient, pull(1.0)["head"])


@pytest.mark.parametrize("name", ["logits", "speed"])
@pytest.mark.parametrize(
    "test", [test_vmap_outside_grad, test_vmap_inside_grad, test_checkpoint, test_jvp, test_hessian]
)
def test_through_the_kernels(test, name, interpreter):
    if test is test_checkpoint and interpreter == "gpu_interpret":
        pytest.skip("JAX's GPU interpreter has side effects, which checkpoint refuses")
    test(SUBJECTS[name].on(interpreter))


_WIDE = logits_inputs((5,), 2305, ignored=0.3)
_TALL = head_inputs((1100,), 1300, ignored=0.3)
_ABSENT = {"where": np.arange(2305)[None] > 1, "label_smoothing": 0.1, "softcap": 5.0}
_HIDDEN_NAN = np.where(_TALL["labels"][:, None] < 0, np.float32(np.nan), _TALL["hidden"])
LARGE_SUBJECTS = [
    Subject("log_softmax", {"x": _WIDE["logits"]}, {}, {}),
    Subject("cross_entropy", without(_WIDE, "labels"), without(_WIDE, "logits"), _ABSENT),
    Subject(
        "linear_cross_entropy",
        {"hidden": _HIDDEN_NAN, "head": _TALL["head"]},
        {"labels": _TALL["labels"]},
        {"denominator": 4},
    ),
]


@pytest.mark.parametrize("large", LARGE_SUBJECTS, ids=lambda subject: subject.name)
@pytest.mark.parametrize("test", [test_jvp, test_grad_of_grad])
def test_over_several_chunks_and_tiles(test, large):
    test(large)


def test_second_derivatives_stay_finite_beside_absent_classes_and_dropped_rows():
    logits = np.float32([[-np.inf, 0, 0], [np.nan] * 3])
    hessian = jax.jit(jax.hessian(jaxloss.cross_entropy))(logits, np.int32([1, -100]))
    expected = np.zeros((2, 3, 2, 3))
    expected[0, 1:, 0, 1:] = [[0.25, -0.25], [-0.25, 0.25]]
    assert_close(hessian, expected)


def test_new_values_of_labels_and_options_do_not_retrace():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def loss(arguments):
        return jaxloss.linear_cross_entropy(**arguments)

    for seed, ignored in enumerate([0.0, 0.5, 1.0]):
        options = {"temperature": 1.0 + seed, "label_smoothing": 0.1 * seed, "denominator": seed}
        arguments = _HEAD | options | {"labels": class_ids(seed, 6, 11, ignored)}
        assert_close(loss(arguments), expect("linear_cross_entropy", **arguments)[0])


@pytest.mark.parametrize("name", ["logits", "speed", "log_softmax"])
def test_a_repeated_call_outside_jit_compiles_nothing(name, caplog):
    subject = SUBJECTS[name]
    step = jax.value_and_grad(subject)
    step(subject.parameters, subject.data)
    with jax.log_compiles():
        step(subject.parameters, subject.batches()[1])
    assert "Compiling" not in caplog.text


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_value_and_gradient(self):
        for subject in (SUBJECTS["logits"], SUBJECTS["speed"]):
            step = self.variant(jax.value_and_grad(subject))
            expected = subject.expected(subject.parameters, subject.data)
            assert_matches(step(subject.parameters, subject.data), expected)
