"""The kernels' times beside the XLA back end's, their peers' and that of a plain copy."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxloss
from jaxloss.selfcheck.accuracy import failure_of
from jaxloss.selfcheck.peers import jax_peers
from jaxloss.selfcheck.timing import milliseconds

HEADING = (
    "\nMilliseconds, with temporary MiB in brackets. A copy reads and writes the logits once.\n"
    f"{'':<56}{'of copy':>8}{'kernel':>17}{'xla':>17}   peers\n"
)


class Race(NamedTuple):
    """The softmaxes are timed forward, and the losses with their gradients."""

    function: str
    shape: tuple[int, ...]  # rows and classes, with the hidden size between them for a head
    dtype: str = "bfloat16"
    against_torch: bool = False

    @property
    def name(self) -> str:
        return f"time {self.function} {'x'.join(map(str, self.shape))} {self.dtype}"


def cases(small: bool) -> list[Race]:
    if small:
        return [Race("softmax", (4, 16))]
    on_gpu = jax.default_backend() == "gpu"
    races = [Race("cross_entropy", (16384, 131072), against_torch=on_gpu)]
    # A gibibyte of logits is far more than any cache holds.
    for classes in (4096, 8192, 16384, 32768, 50257, 65536, 131072):
        races += [Race(name, (2**29 // classes, classes)) for name in ("softmax", "log_softmax")]
    for classes in (47, 1000, 262144):
        races.append(Race("softmax", (2**29 // classes, classes)))
    for classes in (1000, 32768, 50257):
        races.append(Race("cross_entropy", (2**29 // classes, classes)))
    for name in ("softmax", "cross_entropy"):
        races.append(Race(name, (8192, 32768), "float32"))
    races.append(Race("linear_cross_entropy", (16384, 768, 50257)))
    races.append(Race("linear_cross_entropy", (32768 if on_gpu else 4096, 4096, 128256)))
    return races


def _inputs(race: Race) -> tuple[Array, ...]:
    def normal(seed: int, *shape: int) -> Array:
        return jax.random.normal(jax.random.key(seed), shape, race.dtype)

    rows, *features, classes = race.shape
    labels = jax.random.randint(jax.random.key(0), (rows,), 0, classes)
    if features:
        return normal(1, rows, *features), normal(2, *features, classes) / 32, labels
    return (normal(1, rows, classes), labels)[: 2 if race.function == "cross_entropy" else 1]


def _programs(race: Race, implementation: str) -> dict[str, Any]:
    """Each contender, compiled, and the program that makes their inputs."""
    ours = getattr(jaxloss, race.function)
    functions: dict[str, Any] = {
        "kernel": functools.partial(ours, implementation=implementation),
        "xla": functools.partial(ours, implementation="xla"),
        **jax_peers(race.function),
    }
    make_inputs = jax.jit(functools.partial(_inputs, race))
    inputs = make_inputs.eval_shape()
    if len(inputs) > 1:
        floating = tuple(range(len(inputs) - 1))
        functions = {name: jax.value_and_grad(f, floating) for name, f in functions.items()}
    if len(race.shape) == 2:
        functions["copy"] = lambda logits, *_: jnp.copy(logits)
    programs = {name: jax.jit(f).lower(*inputs).compile() for name, f in functions.items()}
    return programs | {"inputs": make_inputs.lower().compile()}


def _measure(programs: dict[str, Any]) -> dict[str, Any]:
    inputs, calls = programs.pop("inputs")(), {}
    for name, program in programs.items():
        try:
            jax.block_until_ready(program(*inputs))
            calls[name] = functools.partial(program, *inputs)
        except jax.errors.JaxRuntimeError as error:
            # On a small card, a peer may need more memory than there is.
            if name == "kernel" or "RESOURCE_EXHAUSTED" not in str(error):
                raise
    sizes = {
        name: each.memory_analysis().temp_size_in_bytes / 2**20 for name, each in programs.items()
    }
    return {"milliseconds": milliseconds(calls), "temporary_mib": sizes}


def run_all(
    races: list[Race], implementation: str, torch_times: dict[tuple[int, ...], float]
) -> Iterator[dict[str, Any]]:
    # All compiling ends first, because XLA tries out matmuls on the device as it compiles.
    with ThreadPoolExecutor(8) as pool:
        compiled = [pool.submit(_programs, race, implementation) for race in races]
    for race, programs in zip(races, compiled, strict=True):
        try:
            record = _measure(programs.result())
        except Exception as raised:  # As in the checks, go on to the next case.
            yield {"case": race.name, "failure": failure_of(raised)}
            continue
        if race.against_torch and race.shape in torch_times:
            record["milliseconds"]["torch.compile"] = torch_times[race.shape]
        yield {"case": race.name, "failure": None} | record


def describe(record: dict[str, Any]) -> str:
    if record["failure"]:
        return f"{record['case']:<56}FAILED: {record['failure']}"
    times, temporaries = record["milliseconds"], record["temporary_mib"]
    cells = {name: f"{taken:.3f}" for name, taken in times.items()}
    for name, size in temporaries.items():
        cells[name] = f"{cells.get(name, 'out of memory')} ({size:.0f})"
    share = f"{times['copy'] / times['kernel']:.0%}" if "copy" in times else ""
    ours = f"{record['case']:<56}{share:>8}{cells.pop('kernel'):>17}{cells.pop('xla'):>17}"
    return (
        f"{ours}   {', '.join(f'{name} {cell}' for name, cell in cells.items() if name != 'copy')}"
    )
