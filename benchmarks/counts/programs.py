"""Callers' programs. Each is written once, over `Formulas`, so that only the loss differs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P, lax

import jaxloss
from benchmarks.workloads import Function
from jaxloss.selfcheck import peers


class Formulas(NamedTuple):
    softmax: Function
    log_softmax: Function
    cross_entropy: Function
    distillation_loss: Function
    linear_cross_entropy: Function


Program = Callable[..., Any]  # of `Formulas` and arrays

PLAIN = Formulas(
    jax.nn.softmax,
    jax.nn.log_softmax,
    peers.widened(peers.optax_loss),
    peers.widened(peers.optax_kl),
    lambda hidden, head, labels: peers.optax_loss((hidden @ head).astype(jnp.float32), labels),
)


def ours(**options: Any) -> Formulas:
    functions = (getattr(jaxloss, name) for name in Formulas._fields)
    return Formulas(*(partial(function, **options) for function in functions))


def alone(name: str) -> Program:
    return lambda formulas, *arrays: getattr(formulas, name)(*arrays)


def loss_of_cast(formulas: Formulas, logits: Array, labels: Array) -> Array:
    return formulas.cross_entropy(logits.astype(jnp.float32), labels)


def attention_weights(formulas: Formulas, scores: Array, mask: Array) -> Array:
    masked = jnp.where(mask, scores.astype(jnp.float32) * 128**-0.5, -1e30)
    return formulas.softmax(masked).astype(scores.dtype)


def attention_block(formulas: Formulas, queries: Array, keys: Array, values: Array) -> Array:
    causal = jnp.tri(queries.shape[-2], dtype=bool)
    return attention_weights(formulas, queries @ keys.mT, causal) @ values


def _layer(inputs: Array, weights: Array) -> Array:
    """Gives the hidden states' gradient somewhere to go."""
    return jnp.tanh(inputs @ weights)


def classifier(
    formulas: Formulas, weights: Array, head: Array, bias: Array, inputs: Array, labels: Array
) -> Array:
    return loss_of_cast(formulas, _layer(inputs, weights) @ head + bias, labels)


def masked_classifier(
    formulas: Formulas, weights: Array, head: Array, allowed: Array, inputs: Array, labels: Array
) -> Array:
    logits = (_layer(inputs, weights) @ head).astype(jnp.float32) / 0.7
    return formulas.cross_entropy(jnp.where(allowed, logits, -1e30), labels)


def policy(formulas: Formulas, weights: Array, head: Array, inputs: Array, actions: Array) -> Array:
    """A policy gradient's log-probabilities, with an entropy bonus."""
    logs = formulas.log_softmax((_layer(inputs, weights) @ head).astype(jnp.float32))
    taken = jnp.take_along_axis(logs, actions[:, None], 1)
    return 0.01 * (jnp.exp(logs) * logs).sum(1).mean() - taken.mean()


def language_model(
    formulas: Formulas, weights: Array, head: Array, inputs: Array, labels: Array
) -> Array:
    return formulas.linear_cross_entropy(_layer(inputs, weights), head, labels)


def cast_head(formulas: Formulas, hidden: Array, head: Array, labels: Array) -> Array:
    return formulas.linear_cross_entropy(hidden, head.astype(hidden.dtype), labels)


def accumulated(formulas: Formulas, head: Array, hidden: Array, labels: Array) -> Array:
    """The head's gradient over microbatches, summed on each device and only then across them."""
    marked = jax.reshard(head, P(reduced={"data"}))

    def add(total: Array, microbatch: tuple[Array, Array]) -> tuple[Array, None]:
        states, targets = microbatch
        return total + jax.grad(formulas.linear_cross_entropy, 1)(states, marked, targets), None

    zeros = jnp.zeros(head.shape, head.dtype, out_sharding=P(unreduced={"data"}))
    return jax.reshard(lax.scan(add, zeros, (hidden, labels))[0], P())
