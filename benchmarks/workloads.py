"""Each workload's inputs, and how jaxloss and its JAX peers compute it."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss
from benchmarks.cases import Case
from jaxloss.selfcheck import peers
from jaxloss.selfcheck.peers import CLASS_AXIS, SMOOTHING, TOP_K

Function = Callable[..., Any]
HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None


class Workload(NamedTuple):
    arrays: tuple[Array, ...]
    trained: int  # how many of the first arrays get a gradient
    per_row: tuple[bool, ...]  # which arrays have a row axis first, for the modes that split it
    contenders: dict[str, Function]
    comparable: Function = lambda result: result  # what contenders must agree on


def _our_metrics(logits: Array, labels: Array) -> tuple[Array, ...]:
    loss, stats = jaxloss.cross_entropy(logits, labels, return_stats=True)
    totals = jaxloss.Metrics.from_stats(stats, top_k=TOP_K)
    return loss, totals.correct[0] / len(labels), totals.top_k_correct[0] / len(labels)


def _row_workload(case: Case, keys: Array) -> Workload:
    logits, other = (2 * jax.random.normal(key, case.shape, case.dtype) for key in keys[:2])
    labels = jax.random.randint(keys[2], case.shape[:1] + case.shape[2:], 0, case.shape[1])
    cross_entropy = partial(jaxloss.cross_entropy, axis=CLASS_AXIS)
    rest, ours = {
        "softmax": ((), partial(jaxloss.softmax, axis=CLASS_AXIS)),
        "log_softmax": ((), partial(jaxloss.log_softmax, axis=CLASS_AXIS)),
        "cross_entropy": ((labels,), cross_entropy),
        "smoothed": ((labels,), partial(cross_entropy, label_smoothing=SMOOTHING)),
        "dense": ((jax.nn.softmax(other, CLASS_AXIS),), cross_entropy),
        "optax_name": ((labels,), jaxloss.softmax_cross_entropy_with_integer_labels),
        "metrics": ((labels,), _our_metrics),
        "nll_loss": ((labels,), jaxloss.nll_loss),
        "distillation": ((other,), jaxloss.distillation_loss),
    }[case.workload]
    peer = peers.ON_LOGITS[case.workload]
    contenders = {"jaxloss": ours, "optax": peers.widened(peer)}
    if case.dtype != "float32":
        contenders["optax, rounded"] = peer
    return Workload((logits, *rest), 1, (True,) * (1 + len(rest)), contenders)


def _unfused(case: Case, rounded: bool) -> Function:
    project = partial(peers.head_logits, rounded=rounded)
    return {
        "log_probs": lambda *x: -peers.optax_losses(project(*x[:2]), x[2]),
        "head_distillation": lambda *x: peers.optax_kl(project(*x[:2]), project(*x[2:])),
    }.get(case.workload, partial(peers.optax_head_loss, ignoring=case.ignored > 0, rounded=rounded))


def _tokamax_loss(hidden: Array, head: Array, labels: Array, reduction: str) -> Array:
    import tokamax

    return tokamax.linear_softmax_cross_entropy_loss(hidden, labels, head, reduction=reduction)


def tokamax_log_probs(hidden: Array, head: Array, labels: Array) -> Array:
    return -_tokamax_loss(hidden, head, labels, "none")


def _tokamax(case: Case, hidden: Array, head: Array, labels: Array) -> Array:
    if case.workload == "log_probs":
        return tokamax_log_probs(hidden, head, labels)
    if case.ignored:
        counted = labels >= 0
        losses = _tokamax_loss(hidden, head, labels * counted, "none")
        return (losses * counted).sum() / counted.sum()
    return _tokamax_loss(hidden, head, labels, "mean")


def model(case: Case, key: Array) -> tuple[Array, Array]:
    """Hidden states and a head."""
    rows, size, classes = case.shape
    hidden, head = jax.random.split(key)
    states = jax.random.normal(hidden, (rows, size), case.dtype)
    return states, jax.random.normal(head, (size, classes), case.dtype) * size**-0.5


def head_labels(case: Case, keys: Array) -> Array:
    rows, _, classes = case.shape
    labels = jax.random.randint(keys[2], (rows,), 0, classes)
    if case.ignored:
        labels = jnp.where(jax.random.bernoulli(keys[1], case.ignored, (rows,)), -100, labels)
    return labels


def _head_workload(case: Case, keys: Array) -> Workload:
    student, labels = model(case, keys[0]), head_labels(case, keys)
    ours = {
        "head_memory_strategy": partial(jaxloss.linear_cross_entropy, strategy="memory"),
        "log_probs": jaxloss.linear_log_probs,
        "head_distillation": jaxloss.linear_distillation_loss,
    }.get(case.workload, jaxloss.linear_cross_entropy)
    contenders = {"jaxloss": ours, "optax": _unfused(case, rounded=False)}
    if case.dtype != "float32":
        contenders["optax, rounded"] = _unfused(case, rounded=True)
    if case.workload == "head_distillation":
        return Workload((*student, *model(case, keys[1])), 2, (True, False) * 2, contenders)
    if HAS_TOKAMAX:
        contenders["tokamax"] = partial(_tokamax, case)
    trained = 1 if case.workload == "frozen_head" else 2
    return Workload((*student, labels), trained, (True, False, True), contenders)


def build(case: Case) -> Workload:
    """`optax`, or `jax.nn` for the softmaxes, works in float32 like jaxloss unless `rounded`."""
    keys = jax.random.split(jax.random.key(0), 3)
    return (_head_workload if case.through_head else _row_workload)(case, keys)
