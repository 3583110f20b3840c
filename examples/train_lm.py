"""Trains a small word-level language model through `jaxloss.linear_cross_entropy`.

The model predicts each word from the few before it. It is scored on the last tenth of the text,
and its training step is timed beside the same step with optax's loss.
"""

import argparse
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from common import (
    IGNORED,
    InputError,
    Params,
    compare_steps,
    compile_step,
    dropout,
    one_line_errors,
    optax_head_loss,
    positive,
    read_text,
    require_extra,
    run_steps,
)
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

import jaxloss

with suppress(ModuleNotFoundError):  # `require_extra` reports it.
    import optax

CONTEXT, WIDTH, DROPOUT, LEARNING_RATE = 4, 128, 0.3, 1e-2
FEWEST_WORDS = 100
SIZES = {"steps": 400, "batch": 1024, "vocabulary": 16384, "words": None}
# The interpreters simulate a kernel in Python, far too slowly for more.
INTERPRETED_SIZES = {"steps": 3, "batch": 16, "vocabulary": 128, "words": 200}
JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}\N{MONGOLIAN VOWEL SEPARATOR}"
# Typography that leaves a word the same word.
PLAIN_FORMS = str.maketrans(
    {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{SOFT HYPHEN}": "", "\N{WORD JOINER}": ""}
)


def python_reference() -> str:
    """Topics repeat each other's paragraphs, which would leak into the held-out text."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def split_words(text: str) -> list[str]:
    """Words in lower case, and runs of punctuation."""
    plain = unicodedata.normalize("NFKC", text).lower().translate(PLAIN_FORMS)
    # `\w` leaves out combining marks, such as the vowel signs of Indic scripts.
    marks = "".join(char for char in set(plain) if unicodedata.category(char).startswith("M"))
    letters = rf"\w[\w{marks}{JOINERS}]*"
    return re.findall(rf"{letters}(?:'{letters})*|[^\w\s]+", plain)


def encode(words: list[str], vocabulary_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Word ids for training and held out. Id 0 stands for every word that is rare in training."""
    boundary = len(words) * 9 // 10
    commonest = Counter(words[:boundary]).most_common(vocabulary_size - 1)
    index = {word: rank for rank, (word, count) in enumerate(commonest, 1) if count > 1}
    if not index:
        raise InputError("the vocabulary is empty: it needs words that occur at least twice")
    ids = np.array([index.get(word, 0) for word in words], np.int32)
    return ids[:boundary], ids[boundary:]


def initial_params(key: Array, unigram_log_probs: np.ndarray) -> Params:
    embedding_key, mix_key = jax.random.split(key)
    return {
        "embedding": 0.05 * jax.random.normal(embedding_key, (len(unigram_log_probs), WIDTH)),
        "mix": jax.nn.initializers.lecun_normal()(mix_key, (CONTEXT * WIDTH, WIDTH)),
        # The model starts level with the unigram model, so all it gains comes from the context.
        "bias": jnp.asarray(unigram_log_probs, jnp.float32),
    }


def hidden_states(params: Params, contexts: Array, key: Array | None = None) -> Array:
    embedded = params["embedding"][contexts].reshape(len(contexts), -1)
    return dropout(key, jnp.tanh(embedded @ params["mix"]), DROPOUT)


def model_loss(head_loss: Callable, params: Params, batch: tuple[Array, Array | None]) -> Array:
    """A window is a context and the word after it. The embedding is also the output head."""
    windows, key = batch
    hidden = hidden_states(params, windows[:, :-1], key)
    return head_loss(hidden, params["embedding"], windows[:, -1], bias=params["bias"])


def evaluate(
    head_loss: Callable, params: Params, windows: np.ndarray, batch_size: int
) -> jaxloss.Metrics:
    @jax.jit
    def score(params: Params, windows: Array) -> jaxloss.Metrics:
        _, stats = model_loss(partial(head_loss, return_stats=True), params, (windows, None))
        return jaxloss.Metrics.from_stats(stats)

    # Ignored rows fill the last batch, so that one compiled program serves every batch.
    filler = np.full((-len(windows) % batch_size, CONTEXT + 1), [0] * CONTEXT + [IGNORED], np.int32)
    total = jaxloss.Metrics.empty()
    for batch in np.concatenate([windows, filler]).reshape(-1, batch_size, CONTEXT + 1):
        total = total.merge(score(params, batch))
    return total


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's language reference)")
    add(
        "--implementation",
        choices=["auto", "xla", "pallas", "gpu_interpret", "tpu_interpret"],
        default="auto",
        help="pallas needs a GPU or TPU; the interpreters take a few small steps without one",
    )
    add("--steps", type=positive(int), help=f"default: {SIZES['steps']}")
    add("--batch", type=positive(int), help=f"words a step (default: {SIZES['batch']})")
    add("--vocabulary", type=positive(int), help=f"at most (default: {SIZES['vocabulary']})")
    add("--words", type=positive(int), help="use only so many words of the text (default: all)")
    interpreted = parser.parse_args(argv).implementation.endswith("_interpret")
    parser.set_defaults(**INTERPRETED_SIZES if interpreted else SIZES)
    return parser.parse_args(argv)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    require_extra("examples")
    source = args.text or "Python's language reference"
    words = split_words(read_text(args.text) if args.text else python_reference())[: args.words]
    if len(words) < FEWEST_WORDS:
        raise InputError(f"need at least {FEWEST_WORDS} words, got {len(words)} from {source}")
    train_ids, held_out_ids = encode(words, args.vocabulary)
    train, held_out = (sliding_window_view(ids, CONTEXT + 1) for ids in (train_ids, held_out_ids))
    counts = np.bincount(train_ids) + 1
    unigram_log_probs = np.log(counts / counts.sum())

    fused_loss = partial(
        jaxloss.linear_cross_entropy, transpose_head=True, implementation=args.implementation
    )
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(LEARNING_RATE, args.steps),
        weight_decay=0.5,
        mask={"embedding": True, "mix": True, "bias": False},
    )
    params = initial_params(jax.random.key(0), unigram_log_probs)
    state = params, optimizer.init(params)
    sampler = np.random.default_rng(0)

    def next_batch() -> tuple[np.ndarray, Array]:
        rows = sampler.integers(len(train), size=args.batch)
        return train[rows], jax.random.key(sampler.integers(2**31))

    try:
        steps = {
            name: compile_step(partial(model_loss, head_loss), optimizer, state, next_batch())
            for name, head_loss in {"jaxloss": fused_loss, "optax": optax_head_loss}.items()
        }
    except ValueError as refusal:  # The named implementation cannot run here, and says why.
        raise InputError(refusal) from refusal

    print(f"{source}: {len(words):,} words, a vocabulary of {len(counts):,}")
    state = run_steps(steps["jaxloss"], state, next_batch, args.steps)

    figures = evaluate(fused_loss, state[0], held_out, args.batch).compute()
    unigram_perplexity = np.exp(-unigram_log_probs[held_out[:, -1]].mean())
    print(f"\nOn {figures['count']:,} held-out words")
    print(f"perplexity {figures['perplexity']:.1f} (unigram model: {unigram_perplexity:.1f})")
    print(f"accuracy {figures['accuracy']:.1%}, top-5 accuracy {figures['top_k_accuracy']:.1%}")
    compare_steps(steps, state, next_batch(), rounds=min(args.steps, 20))


if __name__ == "__main__":
    main()
