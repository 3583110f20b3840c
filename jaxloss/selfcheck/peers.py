"""What users would run in place of jaxloss. Each peer is used only if it is installed."""

import contextlib
import functools
import importlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

_TORCH_SECONDS = 120


def missing_peers() -> list[str]:
    return [name for name in ("optax", "torch") if importlib.util.find_spec(name) is None]


def _optax_loss(logits: Array, labels: Array) -> Array:
    optax = importlib.import_module("optax")
    # optax computes in its input's type, so its users convert first.
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _optax_head(logits_type: Any, hidden: Array, head: Array, labels: Array) -> Array:
    return _optax_loss(jnp.dot(hidden, head, preferred_element_type=logits_type), labels)


def jax_peers(function: str) -> dict[str, Callable[..., Array]]:
    """The counterparts of a public function, by name."""
    if hasattr(jax.nn, function):
        return {"jax.nn": getattr(jax.nn, function)}
    if "optax" in missing_peers():
        return {}
    if function == "cross_entropy":
        return {"optax": _optax_loss}
    return {
        "optax": functools.partial(_optax_head, jnp.float32),
        "optax on rounded logits": functools.partial(_optax_head, None),
    }


class TorchPeer(contextlib.AbstractContextManager["TorchPeer"]):
    """A process that compiles PyTorch's cross-entropy at once, and times it when asked to."""

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        self._shapes, self._process = shapes, None
        if shapes and "torch" not in missing_peers():
            command = [sys.executable, "-m", "jaxloss.selfcheck.torch_peer", json.dumps(shapes)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, text=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def times(self) -> dict[tuple[int, ...], float]:
        """Milliseconds by shape. The device should be idle."""
        if self._process is None:
            return {}
        try:
            output, errors = self._process.communicate("\n", _TORCH_SECONDS)
        except subprocess.TimeoutExpired:
            output, errors = "", f"no result in {_TORCH_SECONDS} seconds"
        if self._process.returncode != 0:
            print(f"torch.compile is left out: {errors.strip().rpartition(chr(10))[2]}")
            return {}
        return dict(zip(self._shapes, json.loads(output.splitlines()[-1]), strict=True))
