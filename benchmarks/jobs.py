"""The jobs beyond one label's cross-entropy: their inputs, and how jaxloss and its peers do them.

The peers pick logits and subtract `logsumexp`, as optax does, which spares a whole `log_softmax`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxloss
from benchmarks import workloads
from benchmarks.cases import Case
from benchmarks.workloads import Function, Workload
from jaxloss.selfcheck import peers

TEMPERATURE, LABEL_WEIGHT = 2.0, 0.5  # of distillation with labels
STUDENT_MULTIPLE, TEACHER_MULTIPLE = 128, 1024  # that the heads are padded to

Arrays = tuple[Array, ...]


class Job(NamedTuple):
    """A job through a head. Its functions take the hidden states, the head, then its own arrays."""

    arrays: Callable[[Array, Array, Array], Arrays]  # all of them, from the first two and labels
    ours: Function
    unfused: Function  # first takes the function that makes logits
    tokamax: Function | None = None  # first takes the function that makes one label's log_probs
    yardstick: Function | None = None


def _key(index: int) -> Array:
    """Apart from the keys of the head and the labels."""
    return jax.random.key(100 + index)


def _picked(logits: Array, labels: Array) -> Array:
    """The log-probabilities of `[rows, k]` labels."""
    return jnp.take_along_axis(logits, labels, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)


def _other_ids(case: Case, labels: Array, count: int) -> Array:
    """`[rows, count]` classes that are not the row's label."""
    classes = case.shape[-1]
    return (
        labels[:, None] + jax.random.randint(_key(0), (len(labels), count), 1, classes)
    ) % classes


def _row_job(case: Case, function: Function, arrays: Callable[..., Arrays]) -> Job:
    """`function(log_prob, *data)` is a row's loss. `arrays` gives the labels, then the data."""

    def ours(hidden: Array, head: Array, labels: Array, *data: Array) -> Array:
        return jaxloss.linear_row_loss(
            lambda scores, row: function(scores.log_prob, *row), hidden, head, labels, data
        )

    def mean(score: Function, hidden: Array, head: Array, labels: Array, *data: Array) -> Array:
        if not case.ignored:
            return jax.vmap(function)(score(hidden, head, labels), *data).mean()
        log_probs = score(hidden, head, jnp.maximum(labels, 0))
        return jax.vmap(function)(log_probs, *data).mean(where=labels >= 0)

    def unfused(project: Function, *inputs: Array) -> Array:
        def score(hidden: Array, head: Array, labels: Array) -> Array:
            listed = labels.reshape(len(labels), -1)
            return _picked(project(hidden, head), listed).reshape(labels.shape)

        return mean(score, *inputs)

    def tokamax(score_one: Function, *inputs: Array) -> Array:
        def score(hidden: Array, head: Array, labels: Array) -> Array:
            if labels.ndim == 1:
                return score_one(hidden, head, labels)
            # Gathering the labels' columns spares a sweep for each label after the first.
            logits = jnp.einsum(
                "rh,rkh->rk", hidden, head.T[labels], preferred_element_type=jnp.float32
            )
            # It gives float32 gradients, which must be cast before they meet others.
            recast = (x.astype(jnp.float32).astype(x.dtype) for x in (hidden, head))
            return logits + (score_one(*recast, labels[:, 0]) - logits[:, 0])[:, None]

        return mean(score, *inputs)

    return Job(lambda *given: (*given[:2], *arrays(*given)), ours, unfused, tokamax)


def _focal(case: Case) -> Job:
    return _row_job(
        case, lambda log_prob: -(jnp.expm1(log_prob) ** 2) * log_prob, lambda *given: given[2:]
    )


def _grpo(case: Case) -> Job:
    def loss(log_prob: Array, old: Array, reference: Array, advantage: Array) -> Array:
        ratio, drift = jnp.exp(log_prob - old), reference - log_prob
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        return 0.04 * (jnp.expm1(drift) - drift) - gain

    def arrays(hidden: Array, head: Array, labels: Array) -> Arrays:
        now = jaxloss.linear_log_probs(hidden, head, labels)
        # No ratio is near the clip's edge, where rounding would decide a row's whole gradient.
        moves = jax.random.choice(_key(0), jnp.array([-0.5, -0.05, 0.05, 0.5]), labels.shape)
        drift, advantages = jax.random.normal(_key(1), (2, *labels.shape))
        return labels, now + moves, now + 0.1 * drift, advantages

    return _row_job(case, loss, arrays)


def _mixup(case: Case) -> Job:
    def arrays(hidden: Array, head: Array, labels: Array) -> Arrays:
        share = jax.random.uniform(_key(1), labels.shape)
        return jnp.c_[labels, _other_ids(case, labels, 1)], jnp.c_[share, 1 - share]

    return _row_job(case, lambda log_probs, shares: -(shares * log_probs).sum(), arrays)


def _stored_teacher(case: Case) -> Job:
    def arrays(hidden: Array, head: Array, labels: Array) -> Arrays:
        ids = _other_ids(case, labels, case.k)
        return ids, jax.nn.log_softmax(2 * jax.random.normal(_key(1), ids.shape))

    def plain(hidden: Array, head: Array, ids: Array, _: Array) -> Array:
        return jaxloss.linear_cross_entropy(hidden, head, ids[:, 0])

    job = _row_job(case, lambda ours, stored: (jnp.exp(stored) * (stored - ours)).sum(), arrays)
    return job._replace(yardstick=plain)


def _top_k(case: Case) -> Job:
    def unfused(project: Function, hidden: Array, head: Array) -> Arrays:
        logits = project(hidden, head)
        best, ids = lax.top_k(logits, case.k)
        return best - jax.nn.logsumexp(logits, 1, keepdims=True), ids

    def of_log_softmax(hidden: Array, head: Array) -> Arrays:
        return lax.top_k(jax.nn.log_softmax(peers.head_logits(hidden, head)), case.k)

    ours = partial(jaxloss.linear_top_k, k=case.k)
    return Job(lambda *given: given[:2], ours, unfused, yardstick=of_log_softmax)


def _with_ids_as_logits(hidden: Array, head: Array, result: Arrays) -> Arrays:
    """Rounding reorders classes that nearly tie, so ids are compared by the logits they name."""
    log_probs, ids = result
    return log_probs, jnp.take_along_axis(peers.head_logits(hidden, head), ids, 1)


def _labels_and_teacher(case: Case) -> Job:
    def arrays(hidden: Array, head: Array, labels: Array) -> Arrays:
        return hidden, head, *workloads.model(case, _key(0)), labels

    def ours(*inputs: Array) -> Array:
        return jaxloss.linear_distillation_loss(
            *inputs[:4], labels=inputs[4], label_weight=LABEL_WEIGHT, temperature=TEMPERATURE
        )

    def unfused(project: Function, *inputs: Array) -> Array:
        logits, teacher = project(*inputs[:2]), project(*inputs[2:4])
        divergence = peers.optax_kl(logits / TEMPERATURE, teacher / TEMPERATURE)
        return divergence + LABEL_WEIGHT * peers.optax_loss(logits, inputs[4])

    return Job(arrays, ours, unfused)


def _padded_teacher(case: Case) -> Job:
    classes = case.shape[-1]

    def padded(hidden: Array, head: Array, multiple: int) -> Arrays:
        return hidden, jnp.pad(head, ((0, 0), (0, -classes % multiple)))

    def arrays(hidden: Array, head: Array, _: Array) -> Arrays:
        teacher = padded(*workloads.model(case, _key(0)), TEACHER_MULTIPLE)
        return *padded(hidden, head, STUDENT_MULTIPLE), *teacher

    def unfused(project: Function, *inputs: Array) -> Array:
        return peers.optax_kl(project(*inputs[:2])[:, :classes], project(*inputs[2:])[:, :classes])

    return Job(arrays, partial(jaxloss.linear_distillation_loss, num_classes=classes), unfused)


def _master_weights(case: Case) -> Job:
    """The peers cast the head, and so round its gradient, which jaxloss does not."""

    def unfused(project: Function, hidden: Array, head: Array, labels: Array) -> Array:
        return peers.optax_loss(project(hidden, head.astype(case.dtype)), labels)

    return Job(
        lambda hidden, head, labels: (hidden, head.astype(jnp.float32), labels),
        partial(jaxloss.linear_cross_entropy, dtype=case.dtype),
        unfused,
        lambda score, hidden, head, labels: -score(hidden, head.astype(case.dtype), labels).mean(),
    )


def _exclude(case: Case) -> Job:
    def unfused(project: Function, hidden: Array, head: Array, labels: Array, ids: Array) -> Array:
        # Adding in place needs no mask, and nothing in the backward pass.
        logits = project(hidden, head).at[jnp.arange(len(ids))[:, None], ids].add(-jnp.inf)
        return peers.optax_loss(logits, labels)

    return Job(
        lambda *given: (*given, _other_ids(case, given[2], case.k)),
        lambda *inputs: jaxloss.linear_cross_entropy(*inputs[:3], exclude=inputs[3]),
        unfused,
    )


def _row_temperatures(case: Case) -> Job:
    def arrays(hidden: Array, head: Array, labels: Array) -> Arrays:
        return hidden, head, labels, jax.random.uniform(_key(0), labels.shape, float, 0.6, 1.2)

    def unfused(project: Function, hidden: Array, head: Array, labels: Array, by: Array) -> Array:
        return peers.optax_loss(project(hidden, head) / by[:, None], labels)

    def tokamax(score: Function, hidden: Array, head: Array, labels: Array, by: Array) -> Array:
        return -score((hidden / by[:, None]).astype(hidden.dtype), head, labels).mean()

    return Job(
        arrays,
        lambda *inputs: jaxloss.linear_cross_entropy(*inputs[:3], temperature=inputs[3]),
        unfused,
        tokamax,
    )


def _chunk_size(case: Case) -> Job:
    """optax keeps to the budget too. It takes each chunk's gradients at once: three matmuls."""

    def unfused(project: Function, hidden: Array, head: Array, labels: Array) -> Array:
        def part(hidden: Array, head: Array, chunk: Array) -> Array:
            return peers.optax_losses(project(hidden, head), chunk).sum() / len(labels)

        def forward(hidden: Array, head: Array) -> tuple[Array, Arrays]:
            def add(total: Array, chunk: Arrays) -> tuple[Array, Arrays]:
                loss, (d_hidden, d_head) = jax.value_and_grad(part, (0, 1))(
                    chunk[0], head, chunk[1]
                )
                return total + d_head, (loss, d_hidden)

            chunks = hidden.reshape(-1, case.k, hidden.shape[1]), labels.reshape(-1, case.k)
            d_head, (losses, d_hidden) = lax.scan(add, jnp.zeros(head.shape), chunks)
            return losses.sum(), (d_hidden.reshape(hidden.shape), d_head.astype(head.dtype))

        loss = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        loss.defvjp(forward, lambda held, scale: tuple(x * scale.astype(x.dtype) for x in held))
        return loss(hidden, head)

    # tokamax holds all the logits, which breaks the budget.
    return Job(
        lambda *given: given, partial(jaxloss.linear_cross_entropy, chunk_size=case.k), unfused
    )


def _masked_policy(case: Case) -> Workload:
    """A policy gradient with an entropy bonus, on held logits of which half are legal."""
    rows, classes = case.shape
    actions = jax.random.randint(_key(0), (rows,), 0, classes)
    legal = jax.random.bernoulli(_key(1), 0.5, case.shape).at[jnp.arange(rows), actions].set(True)
    logits = 2 * jax.random.normal(_key(2), case.shape, case.dtype)

    def ours(logits: Array, actions: Array, legal: Array) -> Arrays:
        return jaxloss.log_probs(logits, actions, where=legal, return_entropy=True)

    def plain(logits: Array, actions: Array, legal: Array) -> Arrays:
        # A finite filler keeps 0 * -inf out of the entropy, without a second mask.
        log_p = jax.nn.log_softmax(jnp.where(legal, logits, -1e9))
        return jnp.take_along_axis(log_p, actions[:, None], 1)[:, 0], -(jnp.exp(log_p) * log_p).sum(
            1
        )

    def loss(score: Function, *inputs: Array) -> Arrays:
        log_probs, entropy = score(*inputs[:3])
        return -(inputs[3] * log_probs + 0.01 * entropy).mean(), entropy.mean()

    scorers = {"jaxloss": ours, "optax": peers.widened(plain)}
    if case.dtype != "float32":
        scorers["optax, rounded"] = plain
    arrays = logits, actions, legal, jax.random.uniform(_key(3), (rows,))
    return Workload(arrays, 1, (), {name: partial(loss, score) for name, score in scorers.items()})


THROUGH_HEAD: dict[str, Callable[[Case], Job]] = {
    "focal": _focal,
    "grpo": _grpo,
    "mixup": _mixup,
    "stored_teacher": _stored_teacher,
    "top_k": _top_k,
    "labels_and_teacher": _labels_and_teacher,
    "padded_teacher": _padded_teacher,
    "master_weights": _master_weights,
    "exclude": _exclude,
    "row_temperatures": _row_temperatures,
    "chunk_size": _chunk_size,
}


def build(case: Case) -> Workload:
    if case.workload == "masked_policy":
        return _masked_policy(case)
    job = THROUGH_HEAD[case.workload](case)

    def make_arrays() -> Arrays:
        keys = jax.random.split(jax.random.key(0), 3)
        return job.arrays(*workloads.model(case, keys[0]), workloads.head_labels(case, keys))

    # A case that is only compiled may be larger than the machine's memory.
    arrays: Any = make_arrays() if case.memory_share is None else jax.eval_shape(make_arrays)
    contenders = {"jaxloss": job.ours, "optax": partial(job.unfused, peers.head_logits)}
    if case.dtype != "float32":
        contenders["optax, rounded"] = partial(
            job.unfused, partial(peers.head_logits, rounded=True)
        )
    if job.tokamax and workloads.HAS_TOKAMAX:
        contenders["tokamax"] = partial(job.tokamax, workloads.tokamax_log_probs)
    if case.yardstick:
        contenders[case.yardstick] = job.yardstick
    workload = Workload(arrays, 2, (), contenders)
    if case.workload == "top_k":
        return workload._replace(comparable=partial(_with_ids_as_logits, *arrays))
    return workload
