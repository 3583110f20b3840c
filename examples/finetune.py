"""Scores a text with a pretrained GPT-2, then fine-tunes it on prompt and answer pairs.

Prompts and padding are labelled -100, so the fused head spends no matmul work on them. The last
fifth of the pairs is held out. The built-in text and pairs are model-written.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpt2
import jax
import numpy as np
from common import (
    IGNORED,
    InputError,
    Params,
    compare_steps,
    compile_step,
    file_errors,
    one_line_errors,
    optax_head_loss,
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

PAIRS = Path(__file__).with_name("pairs.jsonl")
TEXT = (
    "The river rose all night, and by morning the water had reached the steps of the library. "
    "Volunteers carried the books upstairs, one box at a time."
)

fused_loss = partial(jaxloss.linear_cross_entropy, transpose_head=True)


class Record(NamedTuple):
    """A pair as the user wrote it."""

    place: str  # the file and line, for messages
    prompt: str
    answer: str


class Pair(NamedTuple):
    """Token ids. Only the answer's are scored."""

    prompt: list[int]
    answer: list[int]


class Batch(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray  # the token that follows each of `tokens`, or IGNORED


def read_records(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{place}: need one JSON object a line ({error.msg})") from error
        match record:
            case {"prompt": str(prompt), "answer": str(answer)}:
                if re.search(r"[\ud800-\udfff]", prompt + answer):
                    raise InputError(f"{place}: a \\u escape gives only half of a character")
                records.append(Record(place, prompt, answer))
            case _:
                raise InputError(f'{place}: need an object whose "prompt" and "answer" are strings')
    if len(records) < 2:
        raise InputError(f"{path} needs at least two pairs: one to train on and one to hold out")
    return records


def encode_pair(record: Record, model: Gpt2) -> Pair:
    pair = Pair(model.encode(f"{record.prompt}\n"), [*model.encode(record.answer), model.end_token])
    if (length := input_length([pair])) > model.context:
        raise InputError(f"{record.place}: {length} tokens, but the model takes {model.context}")
    return pair


def input_length(pairs: list[Pair]) -> int:
    """The last token of an answer is only ever a label."""
    return max(len(prompt) + len(answer) for prompt, answer in pairs) - 1


def to_batch(pairs: list[Pair], length: int) -> Batch:
    """Padding goes last, where causal attention hides it from every real token."""
    tokens = np.zeros((len(pairs), length), np.int32)
    labels = np.full_like(tokens, IGNORED)
    for row, (prompt, answer) in enumerate(pairs):
        end = len(prompt) + len(answer) - 1
        tokens[row, :end] = (prompt + answer)[:-1]
        labels[row, len(prompt) - 1 : end] = answer
    return Batch(tokens, labels)


def answer_loss(model: Gpt2, head_loss: Callable, params: Params, batch: Batch) -> Array:
    return head_loss(model.hidden_states(params, batch.tokens), params[HEAD], batch.labels)


@partial(jax.jit, static_argnums=0)
def row_stats(model: Gpt2, params: Params, batch: Batch) -> jaxloss.RowStats:
    return answer_loss(model, partial(fused_loss, return_stats=True), params, batch)[1]


def score(model: Gpt2, params: Params, pairs: list[Pair], length: int) -> str:
    total = jaxloss.Metrics.empty()
    for pair in pairs:
        stats = row_stats(model, params, to_batch([pair], length))
        total = total.merge(jaxloss.Metrics.from_stats(stats))
    figures = total.compute()
    return (
        f"perplexity {figures['perplexity']:.2f}, accuracy {figures['accuracy']:.1%} "
        f"over {figures['count']:,} tokens"
    )


def text_windows(model: Gpt2, text: str) -> list[Pair]:
    """Pieces that fit the model, each prompted with the token before it."""
    ids = [model.end_token, *model.encode(text)]
    starts = range(1, len(ids), model.context)
    return [Pair([ids[start - 1]], ids[start : start + model.context]) for start in starts]


def greedy_answer(model: Gpt2, params: Params, prompt: list[int], length: int) -> str:
    tokens = list(prompt)
    while len(tokens) <= min(length, len(prompt) + 20):
        # The statistics hold the likeliest token whatever the label is.
        stats = row_stats(model, params, to_batch([Pair(tokens, [model.end_token])], length))
        likeliest = int(np.asarray(stats.prediction)[0, len(tokens) - 1])
        if likeliest == model.end_token:
            break
        tokens.append(likeliest)
    return model.tokenizer.decode(tokens[len(prompt) :])


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="hub name or folder (%(default)s)")
    add("--text", type=Path, help="a text file to score")
    add("--pairs", type=Path, default=PAIRS, help='lines of {"prompt": "...", "answer": "..."}')
    add("--steps", type=positive(int), default=8, help="default: %(default)s")
    add("--batch", type=positive(int), default=32, help="pairs a step (default: %(default)s)")
    add("--learning-rate", type=positive(float), default=1e-4, help="default: %(default)s")
    add("--save", type=Path, help="a new folder for the fine-tuned model")
    return parser.parse_args(argv)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    require_extra("finetune", *gpt2.MODULES)
    # The user's files come first, so that a mistake in them costs no download.
    text = read_text(args.text) if args.text else TEXT
    records = read_records(args.pairs)
    if args.save and args.save.exists():
        raise InputError(f"{args.save} already exists; --save needs a new folder")
    model = gpt2.load_model(args.model)
    pairs = [encode_pair(record, model) for record in records]
    params = gpt2.load_params(model)
    if args.save:
        with file_errors(args.save):
            args.save.mkdir(parents=True)
    boundary, length = len(pairs) * 4 // 5, input_length(pairs)
    train, held_out = pairs[:boundary], pairs[boundary:]

    windows = text_windows(model, text)
    print(f"{args.model}: {sum(array.size for array in params.values()):,} parameters")
    print(f"{args.text or 'Built-in text'}: {score(model, params, windows, input_length(windows))}")

    def report(when: str, params: Params) -> None:
        print(f"\nHeld-out answers {when}: {score(model, params, held_out, length)}")
        for prompt, _ in held_out[:2]:
            answer = greedy_answer(model, params, prompt, length)
            print(f"  {model.tokenizer.decode(prompt).strip()} -> {answer!r}")

    report("before", params)
    counted = sum(len(pair.answer) for pair in train) / (len(train) * length)
    print(f"\nTraining on {len(train)} pairs, padded to {length} tokens; {counted:.0%} are answers")
    sampler = np.random.default_rng(0)

    def next_batch() -> Batch:
        rows = sampler.choice(len(train), min(args.batch, len(train)), replace=False)
        return to_batch([train[row] for row in rows], length)

    optimizer = optax.adam(args.learning_rate)
    state = params, optimizer.init(params)
    steps = {
        name: compile_step(partial(answer_loss, model, head_loss), optimizer, state, next_batch())
        for name, head_loss in {"jaxloss": fused_loss, "optax": optax_head_loss}.items()
    }
    state = run_steps(steps["jaxloss"], state, next_batch, args.steps)
    report("after", state[0])
    if args.save:
        gpt2.save(model, state[0], args.save)
        print(f"\nSaved the model to {args.save}")
    compare_steps(steps, state, next_batch(), rounds=min(args.steps, 3))


if __name__ == "__main__":
    # Prompts and answers may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")
    main()
