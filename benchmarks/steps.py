"""Whole steps: the program makes the logits, and their gradient goes on to the layer below."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.cases import Case
from benchmarks.counts import programs
from benchmarks.workloads import Workload, head_labels, model


def _one_pass(logits: Array, _: Array) -> Array:
    return jnp.square(logits).mean()


# The step with no softmax in it. Its logits are still stored, read once and given a gradient.
_FLOOR = programs.PLAIN._replace(
    softmax=lax.optimization_barrier,
    log_softmax=lax.optimization_barrier,
    cross_entropy=_one_pass,
    linear_cross_entropy=lambda hidden, head, labels: _one_pass(hidden @ head, labels),
)


def _through_a_layer(case: Case, keys: Array) -> tuple[programs.Program, int, tuple[Array, ...]]:
    """The program, how many of its arrays are trained, and the arrays."""
    _, size, classes = case.shape
    (inputs, head), labels = model(case, keys[0]), head_labels(case, keys)
    weights = jax.random.normal(keys[1], (size, size), case.dtype) * size**-0.5
    allowed = jax.random.bernoulli(keys[1], 0.8, (classes,)).at[labels].set(True)
    program, trained, rest = {
        "classifier": (programs.classifier, (jnp.zeros(classes, case.dtype),), ()),
        "masked_classifier": (programs.masked_classifier, (), (allowed,)),
        "policy": (programs.policy, (), ()),
        "language_model": (programs.language_model, (), ()),
    }[case.workload]
    return program, 2 + len(trained), (weights, head, *trained, *rest, inputs, labels)


def build(case: Case) -> Workload:
    """The peer is written as people write it: `hidden @ head` in the model's type, then a cast."""
    keys = jax.random.split(jax.random.key(0), 3)
    if case.workload == "attention":
        arrays = tuple(jax.random.normal(key, case.shape, case.dtype) for key in keys)
        program, trained = programs.attention_block, 3
    else:
        program, trained, arrays = _through_a_layer(case, keys)
    formulas = {"jaxloss": programs.ours(), "optax": programs.PLAIN, "floor": _FLOOR}
    return Workload(arrays, trained, (), {n: partial(program, f) for n, f in formulas.items()})
