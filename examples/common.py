"""What the examples share: reading a user's input, training steps, and timing them."""

import argparse
import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss.selfcheck import peers, timing

with suppress(ModuleNotFoundError):  # `require_extra` reports it.
    import chardet
    import optax
    from tqdm import trange

IGNORED = -100  # jaxloss's default `ignore_index`

Params = dict[str, Array]
State = tuple[Params, "optax.OptState"]

# The usual unfused loss of a tied head.
optax_head_loss = partial(peers.optax_head_loss, transposed=True, ignoring=True)


class InputError(Exception):
    """A fault in what the user supplied, which deserves one line and no traceback."""


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def require_extra(extra: str, *modules: str) -> None:
    """Checks `modules` and those that every example needs.

    Call it once the arguments are parsed, so that `--help` works without them.
    """
    try:
        for module in ("chardet", "optax", "tqdm", *modules):
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'{error.name} is missing; in the jaxloss checkout, run: pip install -e ".[{extra}]"'
        ) from error


def read_text(path: Path) -> str:
    """The same string whichever encoding and line ends the file was saved with."""
    with file_errors(path):
        data = path.read_bytes()
    # With more candidates, short Windows-1252 files are taken for other code pages.
    encoding = chardet.detect(
        data, include_encodings=["utf-8", "utf-8-sig", "utf-16", "cp1252"], max_bytes=len(data) + 1
    )["encoding"]
    refusal = f"{path} is not text in UTF-8, Windows-1252 or UTF-16 with a byte-order mark"
    if encoding is None:
        raise InputError(f"{refusal}: it holds binary data")
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        raise InputError(f"{refusal}: {error.reason} at byte {error.start}") from error
    if "\0" in text:
        raise InputError(f"{refusal}: it holds NUL bytes")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def positive(kind: type[int | float]) -> Callable[[str], float]:
    """An argparse type."""

    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return kind(text)

    return number


def dropout(key: Array | None, x: Array, rate: float) -> Array:
    """With no key, as in evaluation, nothing is dropped."""
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def compile_step(
    loss: Callable[[Params, Any], Array],
    optimizer: "optax.GradientTransformation",
    state: State,
    batch: Any,
) -> jax.stages.Compiled:
    """One update, for arguments shaped like `state` and `batch`. It overwrites its state."""

    def step(state: State, batch: Any) -> tuple[State, Array]:
        params, optimizer_state = state
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), value

    return jax.jit(step, donate_argnums=0).lower(state, batch).compile()


def run_steps(
    step: jax.stages.Compiled, state: State, next_batch: Callable[[], Any], count: int
) -> State:
    with trange(count, desc="training", unit="step") as progress:
        for _ in progress:
            state, loss = step(state, next_batch())
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
    return state


def compare_steps(
    steps: dict[str, jax.stages.Compiled], state: State, batch: Any, rounds: int
) -> None:
    """Prints each step's median time and temporary memory. Uses up `state`."""

    def update(step: jax.stages.Compiled) -> State:
        nonlocal state
        state, _ = step(state, batch)
        return state

    updates = {name: partial(update, step) for name, step in steps.items()}
    for warm_up in updates.values():
        jax.block_until_ready(warm_up())
    times = timing.milliseconds(updates, rounds)

    print(f"\nA whole training step on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"{'loss':<10}{'time':>12}{'temporary memory':>20}")
    for name, step in steps.items():
        mebibytes = step.memory_analysis().temp_size_in_bytes / 2**20
        print(f"{name:<10}{times[name]:>9.1f} ms{mebibytes:>16.1f} MiB")
