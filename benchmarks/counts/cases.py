"""What is counted on one card, and the targets."""

import math
import random
from collections.abc import Iterator
from functools import partial

from benchmarks.cards import H100
from benchmarks.cases import BF16, F32, drawn_size
from benchmarks.counts import programs
from benchmarks.counts.case import Argument, Case, Target

NO_MORE_BYTES = Target("moved")


def sized(name: str, shape: tuple[int, ...], dtype: str) -> str:
    return f"{name} {'x'.join(map(str, shape))} {dtype}"


def on_logits(
    name: str, shape: tuple[int, ...], dtype: str, trained: int, target: Target = NO_MORE_BYTES
) -> Case:
    logits, labels = Argument(shape, dtype), Argument(shape[:-1], "int32")
    program, rest = {
        "softmax": (programs.alone(name), ()),
        "log_softmax": (programs.alone(name), ()),
        "cross_entropy": (programs.alone(name), (labels,)),
        "distillation_loss": (programs.alone(name), (logits,)),
        "loss of a cast": (programs.loss_of_cast, (labels,)),
        "attention weights": (programs.attention_weights, (Argument(shape[-2:], "bool"),)),
    }[name]
    return Case(sized(name, shape, dtype), program, (logits, *rest), trained, (target,))


def on_hidden(name: str, shape: tuple[int, int, int], dtype: str, *targets: Target) -> Case:
    rows, size, classes = shape
    inputs, weights, head, bias = (
        Argument(each, dtype) for each in ((rows, size), (size, size), (size, classes), (classes,))
    )
    allowed, labels = Argument((classes,), "bool"), Argument((rows,), "int32")
    program, trained, rest = {
        "fused head": (programs.alone("linear_cross_entropy"), (inputs, head), ()),
        "step with a bias": (programs.classifier, (weights, head, bias), (inputs,)),
        "step with a mask": (programs.masked_classifier, (weights, head), (allowed, inputs)),
        "step with a policy": (programs.policy, (weights, head), (inputs,)),
        "step with a fused head": (programs.language_model, (weights, head), (inputs,)),
    }[name]
    arguments = (*trained, *rest, labels)
    return Case(
        sized(name, shape, dtype), program, arguments, len(trained), targets or (NO_MORE_BYTES,)
    )


def attention_block(shape: tuple[int, ...], dtype: str, trained: int) -> Case:
    name, arguments = sized("attention block", shape, dtype), (Argument(shape, dtype),) * 3
    return Case(name, programs.attention_block, arguments, trained, (NO_MORE_BYTES,))


def targets() -> Iterator[Case]:
    """All are large enough for `"auto"` to consider the kernel."""
    for trained in 0, 1:
        yield on_logits("attention weights", (4, 16, 2048, 2048), BF16, trained)
        for shape in (65536, 4096), (16384, 16384):
            yield from (on_logits("log_softmax", shape, dtype, trained) for dtype in (BF16, F32))
    yield on_logits("loss of a cast", (8192, 32000), BF16, 0)
    yield on_logits("loss of a cast", (8192, 32000), BF16, 1, Target("moved", 0.55))
    for shape in (65536, 4096), (16384, 16384):
        yield on_logits("cross_entropy", shape, F32, 1, Target("moved", 0.8))
    with_kernel = Target("moved", 0.85, default_on=H100)
    yield on_hidden("fused head", (12288, 1024, 65536), BF16, NO_MORE_BYTES, with_kernel)
    yield on_hidden(
        "fused head", (65536, 2048, 40), BF16, NO_MORE_BYTES, Target("temporaries", 1.1)
    )


def small() -> Iterator[Case]:
    """Calls whose cost is that of their launches."""
    for name in "cross_entropy", "softmax", "log_softmax":
        for shape, dtype in ((128, 10), F32), ((256, 1000), F32), ((256, 1000), BF16):
            for trained in 0, 1:
                yield on_logits(name, shape, dtype, trained, Target("kernels"))
    yield on_hidden("fused head", (128, 64, 10), F32, Target("kernels"))


def steps() -> Iterator[Case]:
    """The logits are made, and their gradient is used, in the same program."""
    for shape, dtype in ((8192, 1024, 32000), BF16), ((4096, 2048, 1000), F32):
        for name in "a bias", "a mask", "a policy", "a fused head":
            yield on_hidden(f"step with {name}", shape, dtype)
    step = on_hidden("step with a bias", (8192, 1024, 32000), BF16)
    yield step._replace(trained=0)
    for trained in 0, 3:
        yield attention_block((4, 16, 2048, 128), BF16, trained)
    for trained in 0, 1:
        yield on_logits("distillation_loss", (8192, 32000), BF16, trained)


def heads() -> Iterator[Case]:
    """Fused heads from a classifier's to a large language model's. Their targets are times."""
    for shape in (256, 2048, 1000), (2000, 512, 100), (16384, 768, 50257), (4096, 4096, 128256):
        yield on_hidden("fused head", shape, BF16)
    large = on_hidden("fused head", (8192, 4096, 128256), BF16)
    yield from (large, large._replace(trained=0))


def drawn(seed: int, count: int) -> Iterator[Case]:
    """Shapes that nobody tuned for."""
    draw = random.Random(seed)
    size = partial(drawn_size, draw)
    for _ in range(count):
        dtype, trained, classes = draw.choice((F32, BF16)), draw.randrange(2), size(10, 150000)
        rows = math.ceil(size(10**6, 10**9) / classes)
        (kind,) = draw.choices(("logits", "hidden", "attention"), (3, 2, 1))
        if kind == "logits":
            name = draw.choice(("softmax", "log_softmax", "cross_entropy", "loss of a cast"))
            yield on_logits(name, (rows, classes), dtype, trained)
        elif kind == "hidden":
            name = draw.choice(("fused head", "step with a bias", "step with a mask"))
            yield on_hidden(name, (min(rows, 65536), size(64, 4096), classes), dtype)
        else:
            yield attention_block(
                (size(1, 8), size(4, 32), size(100, 4096), 64), dtype, 3 * trained
            )
