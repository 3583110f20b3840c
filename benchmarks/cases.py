"""What is timed, and the targets."""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

F32, BF16 = "float32", "bfloat16"
ROW_WORKLOADS = (
    "softmax",
    "log_softmax",
    "cross_entropy",
    "smoothed",
    "dense",
    "optax_name",
    "metrics",
    "nll_loss",
    "distillation",
)
HEAD_WORKLOADS = ("head", "frozen_head", "log_probs", "head_distillation")
JOBS = (
    "focal",
    "grpo",
    "mixup",
    "stored_teacher",
    "top_k",
    "labels_and_teacher",
    "padded_teacher",
    "master_weights",
    "exclude",
    "masked_policy",
    "row_temperatures",
    "chunk_size",
)
STEPS = ("classifier", "masked_classifier", "policy", "attention", "language_model")
JOBS_GOAL = 2  # the geometric mean of the speedups
PLAIN_HEAD, LOG_SOFTMAX_TOP_K = "the plain head", "top_k of log_softmax"


class Case(NamedTuple):
    workload: str
    shape: tuple[int, ...]  # rows x classes, rows x classes x rows, or rows x hidden x classes
    dtype: str
    mode: str = "grad"  # or "value", "eager", "eager_grad", "vmap", "sharded"
    ignored: float = 0.0  # the share of a head's rows, drawn at random
    speedup: float | None = None  # the target, over optax
    memory_share: float | None = None  # the target, of optax's temporary memory; it is not run
    yardstick: str | None = None  # what the target is set against in optax's place; it is no peer
    k: int | None = None  # a job's class ids in each row, or its rows in each chunk

    @property
    def through_head(self) -> bool:
        return self.workload in (*HEAD_WORKLOADS, "head_memory_strategy")

    @property
    def has_gradient(self) -> bool:
        return self.mode not in ("value", "eager")

    def __str__(self) -> str:
        name = f"{self.workload} {'x'.join(map(str, self.shape))} {self.dtype} {self.mode}"
        name += f", k={self.k}" if self.k else ""
        return f"{name}, {self.ignored:.0%} ignored" if self.ignored else name


def targets() -> Iterator[Case]:
    for shape in (2048, 32000), (512, 128256), (1280, 50257):
        yield Case("cross_entropy", shape, BF16, speedup=3)
    for shape in (2048, 32000), (1280, 50257):
        yield Case("smoothed", shape, F32, speedup=3)
    for shape in (2048, 32000), (1280, 50257), (262144, 47), (128, 1000):
        yield Case("cross_entropy", shape, F32, speedup=1)
    yield Case("metrics", (2048, 32000), BF16, speedup=2)
    yield Case("head", (2048, 768, 50257), BF16, speedup=2.25)
    yield Case("head", (2048, 768, 50257), F32, speedup=1)
    yield Case("head", (4096, 128, 32000), BF16, speedup=2.5)
    yield Case("head", (4096, 768, 50257), F32, ignored=0.5, speedup=2)
    yield Case("head", (4096, 768, 50257), BF16, ignored=0.5, speedup=3)
    yield Case("head_distillation", (1024, 768, 50257), BF16, speedup=1)
    large = (16384, 768, 50257)
    yield Case("head", large, BF16, memory_share=1 / 10)
    yield Case("head_memory_strategy", large, BF16, memory_share=1 / 40)
    yield Case("head_distillation", large, BF16, memory_share=1 / 10)


def by_allocator(keeps_memory: bool) -> Iterator[Case]:
    """Targets that are lower where the peer pays for no page faults."""
    head = partial(Case, "head", dtype=BF16, yardstick="optax, rounded")
    yield Case("smoothed", (1500, 30522), F32, speedup=2 if keeps_memory else 3)
    yield head((4000, 96, 30522), speedup=1.5 if keeps_memory else 2.5)
    yield head((4000, 640, 30522), ignored=0.5, speedup=2 if keeps_memory else 3)


def sweep() -> Iterator[Case]:
    """Every workload, and every way of calling the main ones, from tiny to large."""
    for dtype in F32, BF16:
        for workload in ROW_WORKLOADS:
            yield from (Case(workload, shape, dtype) for shape in ((256, 1000), (512, 32000)))
        for workload in "softmax", "log_softmax", "cross_entropy":
            yield from (Case(workload, shape, dtype) for shape in ((8, 10), (16, 21, 16384)))
            yield Case(workload, (512, 32000), dtype, "value")
        for workload in HEAD_WORKLOADS:
            yield Case(workload, (1024, 256, 32000), dtype)
        yield Case("head", (64, 64, 1000), dtype)
        yield Case("head", (1024, 256, 32000), dtype, "value")
        for mode in "vmap", "sharded":
            yield Case("cross_entropy", (512, 32000), dtype, mode)
            yield Case("head", (1024, 256, 32000), dtype, mode)
    for mode in "eager", "eager_grad":
        for workload in "softmax", "log_softmax", "cross_entropy", "dense", "optax_name":
            yield Case(workload, (8, 10), F32, mode)
        yield Case("cross_entropy", (512, 32000), F32, mode)
        yield Case("head", (8, 16, 10), F32, mode)


def scaling() -> Iterator[Case]:
    """Ten times the rows, and ever more of them ignored."""
    for rows in 1024, 10240:
        yield Case("cross_entropy", (rows, 8000), BF16)
        yield Case("head", (rows, 256, 8000), BF16)
    for share in 0.25, 0.5, 0.75, 0.9:
        yield Case("head", (10240, 256, 8000), BF16, ignored=share)


def jobs() -> Iterator[Case]:
    """What goes beyond one label's cross-entropy. Costlier cases have fewer rows."""
    shape, shorter = (1536, 768, 50257), (1024, 768, 50257)
    stored = partial(Case, "stored_teacher", k=64, yardstick=PLAIN_HEAD)
    top_k = partial(Case, "top_k", mode="value", speedup=2, yardstick=LOG_SOFTMAX_TOP_K)
    yield from (Case(job, shape, BF16) for job in ("focal", "grpo", "mixup"))
    yield Case("grpo", shape, BF16, ignored=0.3)  # the prompts
    yield stored(shape, BF16, speedup=1 / 1.15)
    yield from (top_k(shape, BF16, k=k) for k in (64, 8))
    yield from (Case(job, shorter, BF16) for job in ("labels_and_teacher", "padded_teacher"))
    yield from (Case(job, shape, BF16) for job in ("master_weights", "row_temperatures"))
    yield Case("exclude", shape, BF16, k=4)
    yield Case("chunk_size", shape, BF16, k=256)
    yield from (Case("masked_policy", (1024, 32000), dtype) for dtype in (BF16, F32))
    yield Case("grpo", shorter, F32)
    yield stored(shorter, F32, speedup=1 / 1.15)
    yield top_k(shorter, F32, k=64)
    yield stored((16384, 4096, 128256), BF16, memory_share=1.15)


def jobs_on_a_card() -> Iterator[Case]:
    """The same jobs, at sizes that fill an accelerator."""
    for case in jobs():
        if case.dtype == BF16 and case.memory_share is None:
            shape = (16384, 1024, 65536) if len(case.shape) == 3 else (8192, 32000)
            yield case._replace(shape=shape, k=2048 if case.workload == "chunk_size" else case.k)


def drawn_size(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def drawn(seed: int, count: int) -> Iterator[Case]:
    """Shapes that nobody tuned for."""
    draw = random.Random(seed)
    size = partial(drawn_size, draw)
    for _ in range(count):
        workload, dtype = draw.choice(ROW_WORKLOADS + HEAD_WORKLOADS), draw.choice((F32, BF16))
        if workload in HEAD_WORKLOADS:
            yield Case(workload, (size(200, 2000), size(64, 768), size(2000, 60000)), dtype)
        else:
            classes = size(10, 150000)
            yield Case(workload, (max(size(10**5, 3 * 10**7) // classes, 2), classes), dtype)


def steps(seed: int, count: int) -> Iterator[Case]:
    """Whole steps of shapes that nobody tuned for. Each kind takes its turn."""
    draw = random.Random(seed)
    size = partial(drawn_size, draw)
    for index in range(count):
        workload, dtype = STEPS[index % len(STEPS)], draw.choice((F32, BF16))
        logits = size(3 * 10**5, 3 * 10**7)
        if workload == "attention":
            length = size(32, 2048)
            yield Case(workload, (max(logits // (4 * length**2), 1), 4, length, 64), dtype)
        else:
            classes = size(2, 2**18)
            rows = min(max(logits // classes, 16), 2**17)
            yield Case(workload, (rows, size(16, 256), classes), dtype)
