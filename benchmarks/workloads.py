"""Each workload's inputs, and how jaxloss and its JAX peers compute it."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jaxloss
from benchmarks.cases import Case

Function = Callable[..., Any]
SMOOTHING, TOP_K, CLASS_AXIS = 0.1, 5, 1
HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None


class Workload(NamedTuple):
    arrays: tuple[Array, ...]
    trained: int  # how many of the first arrays get a gradient
    per_row: tuple[bool, ...]  # which arrays have a row axis first
    contenders: dict[str, Function]


def _widened(function: Function) -> Function:
    return lambda logits, *rest: function(logits.astype(jnp.float32), *rest)


def _integer_loss(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels, CLASS_AXIS)


def _dense_loss(logits: Array, targets: Array) -> Array:
    return optax.softmax_cross_entropy(logits, targets, CLASS_AXIS).mean()


def _smoothed_loss(logits: Array, labels: Array) -> Array:
    targets = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    return _dense_loss(logits, optax.smooth_labels(targets, SMOOTHING))


def _kl(logits: Array, teacher: Array) -> Array:
    logs = jax.nn.log_softmax(logits), jax.nn.log_softmax(teacher.astype(logits.dtype))
    return optax.losses.kl_divergence_with_log_targets(*logs).mean()


def _peer_metrics(logits: Array, labels: Array) -> tuple[Array, ...]:
    among_best = (lax.top_k(lax.stop_gradient(logits), TOP_K)[1] == labels[:, None]).any(1)
    return (
        _integer_loss(logits, labels).mean(),
        (logits.argmax(1) == labels).mean(),
        among_best.mean(),
    )


def _our_metrics(logits: Array, labels: Array) -> tuple[Array, ...]:
    loss, stats = jaxloss.cross_entropy(logits, labels, return_stats=True)
    totals = jaxloss.Metrics.from_stats(stats, top_k=TOP_K)
    return loss, totals.correct[0] / len(labels), totals.top_k_correct[0] / len(labels)


def _row_workload(case: Case, keys: Array) -> Workload:
    logits, other = (2 * jax.random.normal(key, case.shape, case.dtype) for key in keys[:2])
    labels = jax.random.randint(keys[2], case.shape[:1] + case.shape[2:], 0, case.shape[1])
    cross_entropy = partial(jaxloss.cross_entropy, axis=CLASS_AXIS)
    rest, ours, peer = {
        "softmax": ((), *(partial(f, axis=CLASS_AXIS) for f in (jaxloss.softmax, jax.nn.softmax))),
        "log_softmax": (
            (),
            *(partial(f, axis=CLASS_AXIS) for f in (jaxloss.log_softmax, jax.nn.log_softmax)),
        ),
        "cross_entropy": ((labels,), cross_entropy, lambda *x: _integer_loss(*x).mean()),
        "smoothed": ((labels,), partial(cross_entropy, label_smoothing=SMOOTHING), _smoothed_loss),
        "dense": ((jax.nn.softmax(other, CLASS_AXIS),), cross_entropy, _dense_loss),
        "optax_name": ((labels,), jaxloss.softmax_cross_entropy_with_integer_labels, _integer_loss),
        "metrics": ((labels,), _our_metrics, _peer_metrics),
        "nll_loss": (
            (labels,),
            jaxloss.nll_loss,
            lambda x, y: -jnp.take_along_axis(x, y[:, None], 1).mean(),
        ),
        "distillation": ((other,), jaxloss.distillation_loss, _kl),
    }[case.workload]
    contenders = {"jaxloss": ours, "optax": _widened(peer)}
    if case.dtype != "float32":
        contenders["optax, rounded"] = peer
    return Workload((logits, *rest), 1, (True,) * (1 + len(rest)), contenders)


def _unfused(case: Case, project: Function) -> Function:
    def log_probs(hidden: Array, head: Array, labels: Array) -> Array:
        return -_integer_loss(project(hidden, head), labels)

    def masked_mean(hidden: Array, head: Array, labels: Array) -> Array:
        counted = labels >= 0
        return -(log_probs(hidden, head, labels * counted) * counted).sum() / counted.sum()

    return {
        "log_probs": log_probs,
        "head_distillation": lambda *x: _kl(project(*x[:2]), project(*x[2:])),
    }.get(case.workload, masked_mean if case.ignored else lambda *x: -log_probs(*x).mean())


def _tokamax(case: Case, implementation: str, hidden: Array, head: Array, labels: Array) -> Array:
    import tokamax

    loss = partial(tokamax.linear_softmax_cross_entropy_loss, implementation=implementation)
    if case.workload == "log_probs":
        return -loss(hidden, labels, head, reduction="none")
    if case.ignored:
        counted = labels >= 0
        return (
            loss(hidden, labels * counted, head, reduction="none") * counted
        ).sum() / counted.sum()
    return loss(hidden, labels, head, reduction="mean")


def _head_workload(case: Case, keys: Array) -> Workload:
    rows, size, classes = case.shape

    def model(key: Array) -> tuple[Array, Array]:
        hidden, head = jax.random.split(key)
        states = jax.random.normal(hidden, (rows, size), case.dtype)
        return states, jax.random.normal(head, (size, classes), case.dtype) * size**-0.5

    labels = jax.random.randint(keys[2], (rows,), 0, classes)
    if case.ignored:
        labels = jnp.where(jax.random.bernoulli(keys[1], case.ignored, (rows,)), -100, labels)
    ours = {
        "head_memory_strategy": partial(jaxloss.linear_cross_entropy, strategy="memory"),
        "log_probs": jaxloss.linear_log_probs,
        "head_distillation": jaxloss.linear_distillation_loss,
    }.get(case.workload, jaxloss.linear_cross_entropy)
    exact = partial(jnp.dot, preferred_element_type=jnp.float32)
    contenders = {"jaxloss": ours, "optax": _unfused(case, exact)}
    if case.dtype != "float32":
        contenders["optax, rounded"] = _unfused(case, lambda *x: jnp.dot(*x).astype(jnp.float32))
    if case.workload == "head_distillation":
        return Workload((*model(keys[0]), *model(keys[1])), 2, (True, False) * 2, contenders)
    if HAS_TOKAMAX:
        contenders |= {
            f"tokamax {way}": partial(_tokamax, case, way) for way in ("xla", "chunked_xla")
        }
    trained = 1 if case.workload == "frozen_head" else 2
    return Workload((*model(keys[0]), labels), trained, (True, False, True), contenders)


def build(case: Case) -> Workload:
    """`optax`, or `jax.nn` for the softmaxes, works in float32 like jaxloss unless `rounded`."""
    keys = jax.random.split(jax.random.key(0), 3)
    return (_head_workload if case.through_head else _row_workload)(case, keys)
