"""What is counted on eight H100s, and the targets."""

from collections.abc import Iterator

from jax import P

from benchmarks.cases import BF16, F32
from benchmarks.counts import programs
from benchmarks.counts.case import Argument, Case, Split, Target
from benchmarks.counts.cases import sized

SENT, TEMPORARIES = Target("sent"), Target("temporaries")
LLAMA_8B = 4096, 128256  # hidden size and classes


def _head(
    name: str,
    shape: tuple[int, int, int],
    split: Split,
    head_spec: P,
    *targets: Target,
    dtype: str = BF16,
    stored_as: str | None = None,
) -> Case:
    rows, size, classes = shape
    arguments = (
        Argument((rows, size), dtype, P("data")),
        Argument((size, classes), stored_as or dtype, head_spec),
        Argument((rows,), "int32", P("data")),
    )
    return Case(sized(name, shape, dtype), programs.cast_head, arguments, 2, targets, split)


def _in_shardings_alone() -> Case:
    shape = 16384, 131072
    arguments = Argument(shape, BF16, P("data")), Argument(shape[:1], "int32", P("data"))
    name, program = sized("in_shardings alone", shape, BF16), programs.alone("cross_entropy")
    return Case(name, program, arguments, 1, (SENT, TEMPORARIES), Split(8, 1, "in_shardings"))


def _reduced_head() -> Case:
    microbatches, rows, size, classes = shape = 4, 8192, 1024, 32768
    arguments = (
        Argument((size, classes), BF16),
        Argument((microbatches, rows, size), BF16, P(None, "data")),
        Argument((microbatches, rows), "int32", P(None, "data")),
    )
    name, split = sized("reduced head in a scan", shape, BF16), Split(8, 1, "explicit for both")
    return Case(name, programs.accumulated, arguments, 0, (SENT,), split)


def mesh() -> Iterator[Case]:
    yield _in_shardings_alone()
    yield _reduced_head()

    by_classes, by_hidden, llama = P(None, "model"), P("data"), (8 * 4096, *LLAMA_8B)
    yield _head(
        "Auto 2x4, split classes", (16384, 1024, 65536), Split(2, 4, "auto"), by_classes, SENT
    )
    yield _head("Auto 2x4, Llama-8B", llama, Split(2, 4, "auto"), P("data", "model"), SENT)
    for rows in 4096, 8192:
        shape = 8 * rows, *LLAMA_8B
        yield _head("Auto FSDP, Llama-8B", shape, Split(8, 1, "auto"), by_hidden, SENT)
    yield _head("Auto FSDP, cast head", llama, Split(8, 1, "auto"), by_hidden, SENT, stored_as=F32)

    explicit, faces = Split(8, 1, "explicit"), (512, 512, 10**6)
    yield _head("shared axis", faces, explicit, P(None, "data"), SENT, TEMPORARIES, dtype=F32)
    for rows, share in (4096, 0.99), (8192, 0.75):
        shape, target = (8 * rows, *LLAMA_8B), Target("temporaries", share)
        yield _head("Explicit FSDP, Llama-8B", shape, explicit, by_hidden, SENT, target)
    # The gathered head is half of the plain formula's temporaries, and its logits are the rest.
    value = _head(
        "Explicit FSDP, Llama-8B", llama, explicit, by_hidden, Target("temporaries", 0.65)
    )
    yield value._replace(trained=0)
