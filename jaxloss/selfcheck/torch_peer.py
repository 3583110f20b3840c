"""The peers in PyTorch. Run as a program, it serves `peers.TorchPeer`."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch.nn import functional

from jaxloss.selfcheck.peers import CLASS_AXIS, SMOOTHING, TOP_K
from jaxloss.selfcheck.timing import milliseconds


def _kl(logits: Tensor, teacher: Tensor) -> Tensor:
    logs = (x.log_softmax(1, dtype=torch.float32) for x in (logits, teacher))
    return functional.kl_div(*logs, reduction="batchmean", log_target=True)


def _metrics(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    among_best = (logits.topk(TOP_K).indices == labels[:, None]).any(1)
    correct = logits.argmax(1) == labels
    return (
        functional.cross_entropy(logits, labels),
        correct.float().mean(),
        among_best.float().mean(),
    )


def _head(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(hidden @ head, labels)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x: x.softmax(CLASS_AXIS),
    "log_softmax": lambda x: x.log_softmax(CLASS_AXIS),
    "cross_entropy": lambda x, y: functional.cross_entropy(x, y),
    "smoothed": lambda x, y: functional.cross_entropy(x, y, label_smoothing=SMOOTHING),
    "dense": lambda x, y: functional.cross_entropy(x, y),
    "optax_name": lambda x, y: functional.cross_entropy(x, y, reduction="none"),
    "metrics": _metrics,
    "nll_loss": lambda x, y: functional.nll_loss(x, y),
    "distillation": _kl,
    "head": _head,
    "frozen_head": _head,
    "log_probs": lambda h, w, y: -functional.cross_entropy(h @ w, y, reduction="none"),
    "head_distillation": lambda h, w, g, v: _kl(h @ w, g @ v),
}


def tensor(array: Array) -> Tensor:
    if array.dtype.kind == "i":
        return torch.from_numpy(np.array(array, np.int64))
    return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))


def warmed_up(
    function: Callable[..., Any],
    tensors: Sequence[Tensor],
    trained: int,
    cotangent: Tensor | None,
    compiled: bool,
) -> Callable[[], Any]:
    """A call that gives the result, and the gradients of the first `trained` tensors if any."""
    function = torch.compile(function, dynamic=False) if compiled else function
    moving = [x.requires_grad_() for x in tensors[:trained]]

    def call() -> Any:
        result = function(*tensors)
        if not moving:
            return result
        value = result[0] if isinstance(result, tuple) else result
        return result, torch.autograd.grad(
            value, moving, None if cotangent is None else cotangent.to(value.dtype)
        )

    call()
    return call


def main(shapes: list[list[int]]) -> None:
    """Compiles the cross-entropy of bfloat16 logits on a GPU, and times it once a line arrives."""

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return FUNCTIONS["cross_entropy"](logits.float(), labels)

    calls = {}
    for rows, classes in shapes:
        logits = torch.randn(rows, classes, dtype=torch.bfloat16, device="cuda")
        labels = torch.randint(classes, (rows,), device="cuda")
        calls[f"{rows}x{classes}"] = warmed_up(loss, [logits, labels], 1, None, True)
    sys.stdin.readline()
    print(
        json.dumps([*milliseconds(calls, synchronize=lambda _: torch.cuda.synchronize()).values()])
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
