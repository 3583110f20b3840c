"""What is counted on eight H100s, and the targets."""

from collections.abc import Iterator

from jax import P

from benchmarks.cases import BF16, F32
from benchmarks.counts import programs
from benchmarks.counts.case import Argument, Case, Split, Target
from benchmarks.counts.cases import sized

SENT, TEMPORARIES = Target("sent"), Target("temporaries")
FSDP, EXPLICIT = P("data"), Split(8, 1, "explicit")


def _llama(rows_a_device: int) -> tuple[int, int, int]:
    return 8 * rows_a_device, 4096, 128256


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
    name, split = (
        sized("reduced head's gradient in a scan", shape, BF16),
        Split(8, 1, "explicit for both"),
    )
    return Case(name, programs.accumulated, arguments, 0, (SENT,), split)


def _communication() -> Iterator[Case]:
    yield _in_shardings_alone()
    yield _reduced_head()
    grid, small = Split(2, 4, "auto"), (8192, 1024, 32768)
    yield _head("Auto 2x4, split classes", small, grid, P(None, "model"), SENT, dtype=F32)
    yield _head("Auto 2x4, Llama-8B", _llama(4096), grid, P("data", "model"), SENT)
    yield _head("Auto FSDP, Llama-8B", _llama(4096), Split(8, 1, "auto"), FSDP, SENT)
    for name, told_by in ("Auto FSDP", "auto"), ("Auto FSDP with layout=", "layout"):
        split = Split(8, 1, told_by)
        yield _head(f"{name}, cast head", _llama(4096), split, FSDP, SENT, stored_as=F32)
    faces = 4096, 512, 10**6
    # Merging in one collective, where the plain formula takes three, adds 96 bytes to a row's 4096.
    yield _head("shared axis", faces, EXPLICIT, P(None, "data"), Target("sent", 1.03), dtype=F32)


def _memory() -> Iterator[Case]:
    name = "Explicit FSDP, Llama-8B"
    for rows, share in (4096, 0.99), (8192, 0.75):
        yield _head(name, _llama(rows), EXPLICIT, FSDP, SENT, Target("temporaries", share))
    # Both leave 300 MiB for a tile. Under FSDP, the gathered head takes 1002 MiB more.
    for title, spec, share in ("whole head, Llama-8B", P(), 0.3), (name, FSDP, 0.65):
        case = _head(title, _llama(4096), EXPLICIT, spec, Target("temporaries", share))
        yield case._replace(trained=0)


def mesh() -> Iterator[Case]:
    yield from _communication()
    yield from _memory()
