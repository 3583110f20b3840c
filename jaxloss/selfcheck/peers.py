"""What users run in place of jaxloss, for the self-check, benchmarks, examples and tests."""

import contextlib
import importlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

SMOOTHING, TOP_K, CLASS_AXIS = 0.1, 5, 1
_TORCH_SECONDS = 120


def missing_peers() -> list[str]:
    return [name for name in ("optax", "torch") if importlib.util.find_spec(name) is None]


def _optax() -> Any:
    return importlib.import_module("optax")


def optax_losses(logits: Array, labels: Array, axis: int = -1) -> Array:
    return _optax().softmax_cross_entropy_with_integer_labels(logits, labels, axis)


def optax_loss(logits: Array, labels: Array, counted: Array | None = None, axis: int = -1) -> Array:
    """The mean over all rows, or over the `counted` ones."""
    labels = labels if counted is None else jnp.maximum(labels, 0)
    return optax_losses(logits, labels, axis).mean(where=counted)


def optax_kl(logits: Array, teacher: Array) -> Array:
    logs = jax.nn.log_softmax(logits), jax.nn.log_softmax(teacher.astype(logits.dtype))
    return _optax().losses.kl_divergence_with_log_targets(*logs).mean()


def _dense_loss(logits: Array, targets: Array) -> Array:
    return _optax().softmax_cross_entropy(logits, targets, CLASS_AXIS).mean()


def _smoothed_loss(logits: Array, labels: Array) -> Array:
    targets = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    return _dense_loss(logits, _optax().smooth_labels(targets, SMOOTHING))


def _metrics(logits: Array, labels: Array) -> tuple[Array, ...]:
    among_best = (lax.top_k(lax.stop_gradient(logits), TOP_K)[1] == labels[:, None]).any(1)
    return optax_loss(logits, labels), (logits.argmax(1) == labels).mean(), among_best.mean()


ON_LOGITS: dict[str, Callable[..., Any]] = {
    "softmax": partial(jax.nn.softmax, axis=CLASS_AXIS),
    "log_softmax": partial(jax.nn.log_softmax, axis=CLASS_AXIS),
    "cross_entropy": partial(optax_loss, axis=CLASS_AXIS),
    "smoothed": _smoothed_loss,
    "dense": _dense_loss,
    "optax_name": partial(optax_losses, axis=CLASS_AXIS),
    "metrics": _metrics,
    "nll_loss": lambda x, y: -jnp.take_along_axis(x, y[:, None], 1).mean(),
    "distillation": optax_kl,
}


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """optax computes in its input's type, so its users convert first."""
    return lambda logits, *rest: function(logits.astype(jnp.float32), *rest)


def head_logits(
    hidden: Array, head: Array, rounded: bool = False, transposed: bool = False
) -> Array:
    """In float32, perhaps `rounded` to the inputs' type on the way, as `hidden @ head` is."""
    # Naming the contracted axis spares XLA a transposed copy of the head.
    formula, dtype = "rh,vh->rv" if transposed else "rh,hv->rv", None if rounded else jnp.float32
    return jnp.einsum(formula, hidden, head, preferred_element_type=dtype).astype(jnp.float32)


def optax_head_loss(
    hidden: Array,
    head: Array,
    labels: Array,
    bias: Any = 0.0,
    *,
    ignoring: bool = False,
    **how: bool,
) -> Array:
    """The usual unfused loss: all the logits, then a mean, `ignoring` negative labels or not."""
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1)
    logits = head_logits(hidden, head, **how) + bias
    return optax_loss(logits, labels, labels >= 0 if ignoring else None)


def jax_peers(function: str) -> dict[str, Callable[..., Array]]:
    """The counterparts of a public function, by name."""
    if hasattr(jax.nn, function):
        return {"jax.nn": ON_LOGITS[function]}
    if "optax" in missing_peers():
        return {}
    if function in ON_LOGITS:
        return {"optax": widened(ON_LOGITS[function])}
    return {
        "optax": optax_head_loss,
        "optax on rounded logits": partial(optax_head_loss, rounded=True),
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
