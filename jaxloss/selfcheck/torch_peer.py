"""The program behind `TorchPeer`: value and gradient of bfloat16 logits under `torch.compile`."""

import functools
import importlib
import json
import sys
from typing import Any

from jaxloss.selfcheck.speed import milliseconds


def main(shapes: list[list[int]]) -> None:
    torch = importlib.import_module("torch")
    loss = torch.compile(
        lambda logits, labels: torch.nn.functional.cross_entropy(logits.float(), labels),
        dynamic=False,
    )

    def value_and_gradient(logits: Any, labels: Any) -> Any:
        return torch.autograd.grad(loss(logits, labels), logits)

    steps = []
    for rows, classes in shapes:
        logits = torch.randn(rows, classes, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        labels = torch.randint(classes, (rows,), device="cuda")
        steps.append(functools.partial(value_and_gradient, logits, labels))
        steps[-1]()
    sys.stdin.readline()
    print(json.dumps([milliseconds(step, lambda _: torch.cuda.synchronize()) for step in steps]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
