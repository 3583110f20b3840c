"""Stores a pretrained GPT-2's likeliest tokens on a text, then distils them into a smaller one.

The student trains on the stored top k alone, with all other tokens as one more class. The last
fifth of the text used is held out, and scored by the true KL divergence over the whole vocabulary.
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from common import (
    InputError,
    Params,
    compare_steps,
    compile_step,
    one_line_errors,
    positive,
    read_text,
    require_extra,
    run_steps,
)
from gpt2 import HEAD, Gpt2
from jax import Array

import jaxloss

with suppress(ModuleNotFoundError):  # `require_extra` reports it.
    import optax
    from tqdm import tqdm

SMALLEST_REST = 1e-6  # One minus a float32 sum is rounding noise below this, and may be zero.
CHARACTERS_PER_TOKEN = 16  # English has about 4, so this many leave `--tokens` to do the cutting.


class Batch(NamedTuple):
    """Tokens, and the teacher's `k` likeliest successors of each."""

    tokens: np.ndarray
    log_probs: np.ndarray
    ids: np.ndarray


def with_rest(log_probs: Array) -> Array:
    """Appends the log-probability of all the other tokens together."""
    rest = 1 - jnp.exp(log_probs).sum(-1, keepdims=True)
    return jnp.append(log_probs, jnp.log(jnp.maximum(rest, SMALLEST_REST)), axis=-1)


def top_k_divergence(log_probs: Array, teacher_log_probs: Array) -> Array:
    """KL(teacher ‖ student) over `k + 1` classes, which is a lower bound on the true one."""
    student, teacher = with_rest(log_probs), with_rest(teacher_log_probs)
    return (jnp.exp(teacher) * (teacher - student)).sum(-1)


def fused_loss(hidden: Array, head: Array, batch: Batch) -> Array:
    def row_loss(scores: jaxloss.RowScores, teacher_log_probs: Array) -> Array:
        return top_k_divergence(scores.log_prob, teacher_log_probs)

    return jaxloss.linear_row_loss(
        row_loss, hidden, head, batch.ids, batch.log_probs, transpose_head=True
    )


def unfused_loss(hidden: Array, head: Array, batch: Batch) -> Array:
    logits = hidden @ head.T
    log_probs = jnp.take_along_axis(logits, batch.ids, -1) - jax.nn.logsumexp(logits, -1)[..., None]
    return top_k_divergence(log_probs, batch.log_probs).mean()


def student_loss(student: Gpt2, head_loss: Callable, params: Params, batch: Batch) -> Array:
    return head_loss(student.hidden_states(params, batch.tokens), params[HEAD], batch)


hidden_states = jax.jit(Gpt2.hidden_states, static_argnums=0)
top_k = jax.jit(partial(jaxloss.linear_top_k, transpose_head=True), static_argnums=2)
full_divergence = jax.jit(
    partial(jaxloss.linear_distillation_loss, transpose_head=True, teacher_transpose_head=True)
)


def store_top_k(teacher: Gpt2, params: Params, batches: np.ndarray, k: int) -> list[Batch]:
    """On the host, where a long text takes no accelerator memory."""
    stored = []
    for tokens in tqdm(batches, desc="storing", unit="batch"):
        likeliest = top_k(hidden_states(teacher, params, tokens), params[HEAD], k)
        stored.append(Batch(tokens, *jax.device_get(likeliest)))
    return stored


def split(ids: list[int], batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out batches of windows. No two windows overlap."""
    whole = len(ids) - len(ids) % (batch * length)
    batches = np.array(ids[:whole], np.int32).reshape(-1, batch, length)
    train, held_out = np.split(batches, [len(batches) * 4 // 5])
    shuffled = np.random.default_rng(0).permutation(train.reshape(-1, length))
    return shuffled.reshape(train.shape), held_out


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a text file")
    add("--teacher", default="openai-community/gpt2", help="hub name or folder (%(default)s)")
    add("--student", default="distilbert/distilgpt2", help="hub name or folder (%(default)s)")
    add("--top-k", type=positive(int), default=64, help="default: %(default)s")
    add("--tokens", type=positive(int), default=10240, help="use the first so many (%(default)s)")
    add("--epochs", type=positive(int), default=2, help="default: %(default)s")
    add("--batch", type=positive(int), default=4, help="windows a step (default: %(default)s)")
    add("--length", type=positive(int), default=128, help="tokens a window (default: %(default)s)")
    add("--learning-rate", type=positive(float), default=1e-4, help="at its peak (%(default)s)")
    return parser.parse_args(argv)


def read_tokens(args: argparse.Namespace) -> tuple[Gpt2, Gpt2, list[int]]:
    """The teacher, the student and the text's tokens. No mistake costs a download of weights."""
    fewest = 2 * args.batch * args.length
    need = f"need {fewest:,} tokens, for one batch to train on and one to hold out"
    if args.tokens < fewest:
        raise InputError(f"--tokens is {args.tokens:,}: {need}")
    text = read_text(args.text)[: args.tokens * CHARACTERS_PER_TOKEN]
    if (size := len(text.encode())) < fewest:  # A token is at least a byte.
        raise InputError(f"{args.text} is too short at {size:,} bytes: {need}")
    teacher, student = gpt2.load_model(args.teacher), gpt2.load_model(args.student)
    if (vocabulary := teacher.tokenizer.get_vocab()) != student.tokenizer.get_vocab():
        raise InputError(f"{args.teacher} and {args.student} have different vocabularies")
    if args.top_k > len(vocabulary):
        raise InputError(
            f"--top-k is {args.top_k}, but the vocabulary has {len(vocabulary)} tokens"
        )
    if args.length > (context := min(teacher.context, student.context)):
        raise InputError(f"--length is {args.length}, but the models take {context} tokens")
    if len(ids := teacher.encode(text)[: args.tokens]) < fewest:
        raise InputError(f"{args.text} is too short at {len(ids):,} tokens: {need}")
    return teacher, student, ids


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    require_extra("finetune", *gpt2.MODULES)
    teacher, student, ids = read_tokens(args)
    train, held_out = split(ids, args.batch, args.length)
    print(f"Training on the first {train.size:,} tokens, holding out the next {held_out.size:,}")
    teacher_params, params = gpt2.load_params(teacher), gpt2.load_params(student)

    stored = store_top_k(teacher, teacher_params, train, args.top_k)
    mass = np.mean([np.exp(batch.log_probs).sum(-1) for batch in stored])
    print(f"The top {args.top_k} tokens of {teacher.name} hold {mass:.1%} of its probability")
    targets = [
        (hidden_states(teacher, teacher_params, tokens), teacher_params[HEAD])
        for tokens in held_out
    ]
    del teacher_params  # Training needs none of it, and scoring only the head.

    def report(when: str, params: Params) -> None:
        divergences = [
            full_divergence(hidden_states(student, params, tokens), params[HEAD], *target)
            for tokens, target in zip(held_out, targets, strict=True)
        ]
        print(f"Held-out KL divergence {when}: {np.mean(divergences):.4f} nats a token")

    report("before", params)
    count, next_batch = args.epochs * len(stored), partial(next, cycle(stored))
    # Adam's first updates move every weight by the whole rate, however small its gradient is.
    rate, warm_up = args.learning_rate, count // 8 + 1
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(rate / 10, rate, warm_up, count + 1))
    state = params, optimizer.init(params)
    steps = {
        name: compile_step(partial(student_loss, student, head_loss), optimizer, state, stored[0])
        for name, head_loss in {"jaxloss": fused_loss, "unfused": unfused_loss}.items()
    }
    state = run_steps(steps["jaxloss"], state, next_batch, count)
    report("after", state[0])
    compare_steps(steps, state, stored[0], rounds=min(count, 3))


if __name__ == "__main__":
    main()
