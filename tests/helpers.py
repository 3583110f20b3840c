"""Seeded inputs, tolerances, and the comparison of a public function with the reference."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from row_functions import DERIVATIVES

import jaxloss
from jaxloss.selfcheck import reference
from jaxloss.selfcheck.tolerances import tolerance

IGNORED = -100

# They choose how a result is computed, so the reference does not take them.
_EXECUTION_OPTIONS = {"implementation", "strategy", "chunk_size", "precision", "layout"}


def normal(seed, shape, dtype=np.float32, scale=1.0):
    return np.asarray(scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def uniform(seed, shape, low=0.5, high=1.5, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).uniform(low, high, shape)).astype(dtype)


def class_ids(seed, shape, classes, ignored=0.0):
    """Integer labels, of which about the share `ignored` are ignored."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=shape)
    return np.where(rng.random(shape) < ignored, IGNORED, labels).astype(np.int32)


def dense_targets(seed, shape, dtype=np.float32):
    """Positive targets whose rows do not sum to 1, so that renormalising would show."""
    targets = uniform(seed, shape, 0.1, 1.0, np.float64) ** 4
    mass = uniform(seed + 1, (*shape[:-1], 1))
    return (mass * targets / targets.sum(-1, keepdims=True)).astype(dtype)


def logits_inputs(rows=(6,), classes=11, dtype=np.float32, ignored=0.0, seed=0):
    return {
        "logits": normal(seed, (*rows, classes), dtype, scale=2.0),
        "labels": class_ids(seed + 1, rows, classes, ignored),
    }


def head_inputs(rows=(6,), classes=11, dtype=np.float32, ignored=0.0, seed=0, features=8):
    return {
        "hidden": normal(seed, (*rows, features), dtype),
        "head": normal(seed + 2, (features, classes), dtype, scale=2.0 / features**0.5),
        "labels": class_ids(seed + 1, rows, classes, ignored),
    }


def teacher_inputs(rows=(6,), classes=11, dtype=np.float32, features=5):
    inputs = head_inputs(rows, classes, dtype, seed=20, features=features)
    return {"teacher_hidden": inputs["hidden"], "teacher_head": inputs["head"]}


def traced_options(rows, classes):
    """Every differentiable option of the cross-entropies but `denominator`, as arrays."""
    return {
        "weights": uniform(10, rows),
        "class_weights": uniform(11, classes),
        "label_smoothing": np.float32(0.2),
        "z_loss": np.float32(0.03),
        "softcap": np.float32(4.0),
        "temperature": np.float32(0.8),
    }


def on_grid(inputs):
    """Coarse enough that the logits are exact, so that their ties and order are beyond doubt."""
    coarse = inputs.keys() & {"hidden", "head", "bias"}
    return inputs | {
        name: (np.round(inputs[name] * 8) / 8).astype(inputs[name].dtype) for name in coarse
    }


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def accumulator_type(*dtypes):
    return np.dtype(np.float64 if np.float64 in map(np.dtype, dtypes) else np.float32)


def assert_close(actual, expected, *, working=None, scale=None, name=""):
    """`actual` is `expected`, computed in the type `working` and then rounded once to its own.

    The computation's error is measured against `scale`, by default the largest expected value.
    With `scale=0` every element must be accurate relative to itself.
    """
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    stored = jnp.finfo(actual.dtype)
    error = tolerance(accumulator_type(actual.dtype) if working is None else working)
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected,
        rtol=float(stored.eps) + error,
        # XLA flushes float32 subnormals, while float16 keeps its own.
        atol=error * scale + max(float(stored.smallest_subnormal), 1e-37),
        err_msg=name,
    )


def assert_trees_close(actual, expected, **options):
    jax.tree.map(lambda a, e: assert_close(a, e, **options), actual, expected)


def cotangent_like(value, seed=99):
    """Random cotangents of both signs, none so small that it hides an error."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        signed = rng.uniform(0.5, 1.5, leaf.shape) * rng.choice([-1, 1], leaf.shape)
        return np.asarray(signed).astype(leaf.dtype)

    return jax.tree.map(draw, value)


def split_arrays(arguments):
    """Separates the arrays, which tests trace, from the static options."""
    arrays = {name: x for name, x in arguments.items() if hasattr(x, "dtype") and name != "dtype"}
    return arrays, without(arguments, *arrays)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _differentiate(function, wrt, static, arrays, cotangent):
    chosen = {name: arrays[name] for name in wrt}
    value, pull = jax.vjp(lambda chosen: function(**arrays | chosen, **dict(static)), chosen)
    cotangent = cotangent_like(value) if cotangent is None else cotangent
    return value, pull(cotangent)[0], cotangent


def value_and_gradients(function, wrt, arguments, cotangent=None):
    """Returns the value, gradients and cotangent. Calls that differ only in arrays compile once."""
    arrays, static = split_arrays(arguments)
    return _differentiate(function, tuple(wrt), tuple(static.items()), arrays, cotangent)


def expect(name, **arguments):
    """The reference's value and pullback for a call of the public function `name`."""
    if name == "linear_row_loss":
        arguments["derivative"] = DERIVATIVES[arguments["function"]]
    return getattr(reference, name)(**without(arguments, *_EXECUTION_OPTIONS))


def assert_gradients_close(gradients, expected, arguments):
    """Each gradient has its argument's shape and type, and the expected value."""
    for name, gradient in gradients.items():
        chex.assert_shape(gradient, np.shape(arguments[name]))
        chex.assert_type(gradient, arguments[name].dtype)
        working = scale = None
        if name in ("hidden", "head", "bias"):
            # The gradient of the logits is rounded to the matmuls' type.
            working = jnp.result_type(arguments["hidden"], arguments["head"])
            working = arguments.get("dtype", working)
            working = max(working, accumulator_type(gradient.dtype), key=tolerance)
        elif name not in ("x", "logits"):
            # Sums of terms of order 1 and of both signs, which may cancel.
            scale = max(1.0, np.abs(expected[name]).max(initial=0.0))
        assert_close(gradient, expected[name], working=working, scale=scale, name=name)


def check(name, wrt=None, **arguments):
    """The public function `name` gives the reference's value, and its gradients for `wrt`.

    `wrt` defaults to the logits, or to the hidden states, head and bias.
    """
    if wrt is None:
        wrt = [key for key in ("x", "logits", "hidden", "head", "bias") if key in arguments]
    value, gradients, cotangent = value_and_gradients(getattr(jaxloss, name), wrt, arguments)
    expected, pull = expect(name, **arguments)
    assert_trees_close(value, expected)
    assert_gradients_close(gradients, pull(cotangent), arguments)
    return value, gradients


@partial(jax.jit, static_argnums=(0, 1, 2))
def _differentiate_top_k(place, wrt, static, arrays):
    def call(arrays):
        return jaxloss.linear_top_k(**arrays, **dict(static))

    if place is not None:
        call = place.global_function(jaxloss.linear_top_k, dict(static))

    def projected(chosen):
        log_probs, ids = call(arrays | chosen)
        return (log_probs * cotangent_like(log_probs)).sum(), (log_probs, ids)

    return jax.grad(projected, has_aux=True)({name: arrays[name] for name in wrt})


def check_top_k(wrt=("hidden", "head"), place=None, **arguments):
    """`check` for `linear_top_k`, whose ids must be the reference's wherever a class is present."""
    arrays, static = split_arrays(arguments)
    arrays = arrays if place is None else place.put(arrays, static)
    gradients, (log_probs, ids) = _differentiate_top_k(
        place, tuple(wrt), tuple(static.items()), arrays
    )
    (expected, expected_ids), pull = expect("linear_top_k", **arguments)
    chex.assert_type(ids, np.int32)
    present = expected > -np.inf
    np.testing.assert_array_equal(np.asarray(ids)[present], expected_ids[present])
    assert_close(log_probs, expected)
    assert_gradients_close(gradients, pull(cotangent_like(log_probs)), arguments)
    return log_probs, ids
