"""The workloads in PyTorch, eager and compiled."""

import time
from typing import Any

import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch.nn import functional

from benchmarks.calls import Ready, cotangent_of, first
from benchmarks.cases import Case
from benchmarks.workloads import CLASS_AXIS, SMOOTHING, TOP_K, Function, Workload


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


FUNCTIONS: dict[str, Function] = {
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


def _tensor(array: Array) -> Tensor:
    if array.dtype.kind == "i":
        return torch.from_numpy(np.array(array, np.int64))
    return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))


def prepare(case: Case, workload: Workload, compile_it: bool) -> Ready:
    """On the CPU, in the inputs' type throughout, which is PyTorch's quickest."""
    function = FUNCTIONS[case.workload]
    if compile_it:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    tensors, cotangent = [_tensor(x) for x in workload.arrays], _tensor(cotangent_of(workload))
    trained = [x.requires_grad_() for x in tensors[: workload.trained * case.has_gradient]]

    def call() -> Any:
        result = function(*tensors)
        if not trained:
            return result
        value = first(result)
        return result, torch.autograd.grad(value, trained, cotangent.to(value.dtype))

    start = time.perf_counter()
    call()
    return Ready(call, compile_seconds=time.perf_counter() - start if compile_it else None)
