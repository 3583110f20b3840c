"""Times the counted programs and the jobs on this machine's accelerator, beside plain JAX."""

import argparse
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import cases as timed_cases
from benchmarks import jobs, markdown
from benchmarks.calls import first, with_gradients
from benchmarks.counts import cases
from benchmarks.counts.case import Argument, Case
from benchmarks.counts.programs import PLAIN, ours
from benchmarks.workloads import Function
from jaxloss.selfcheck.timing import take_turns

SUITES = ("targets", "small", "steps", "heads", "drawn", "jobs")
COLUMNS = "case", "ms", "temporary MiB", "the others' time over it (and temporary MiB)"
AGREEMENT = 0.1  # of the largest entry; a peer that rounds its logits to bfloat16 needs that much


class Race(NamedTuple):
    name: str
    inputs: jax.stages.Lowered  # run late, since those of all races would not fit
    programs: dict[str, jax.stages.Lowered]  # the first is the default call


def race_of(
    name: str, inputs: Callable[[], Sequence[Array]], functions: dict[str, Function], trained: int
) -> Race:
    def with_cotangent() -> Sequence[Array]:
        arrays = inputs()
        result = first(jax.eval_shape(next(iter(functions.values())), *arrays))
        return *arrays, jax.random.normal(jax.random.key(0), result.shape, result.dtype)

    make = jax.jit(with_cotangent if trained else inputs)
    programs = {
        key: jax.jit(with_gradients(each, trained) if trained else each).lower(*make.eval_shape())
        for key, each in functions.items()
    }
    return Race(name, make.lower(), programs)


def drawn_inputs(arguments: Sequence[Argument]) -> list[Array]:
    narrowest = min(each.shape[-1] for each in arguments if "float" in each.dtype)

    def drawn(key: Array, shape: tuple[int, ...], dtype: str, _: Any) -> Array:
        if dtype == "bool":
            return jax.random.bernoulli(key, 0.9, shape)
        if dtype == "int32":
            return jax.random.randint(key, shape, 0, narrowest)
        return 0.15 * jax.random.normal(key, shape, dtype)

    keys = jax.random.split(jax.random.key(1, impl="rbg"), len(arguments))
    return [drawn(key, *each) for key, each in zip(keys, arguments, strict=True)]


def of_count(case: Case) -> Race:
    formulas = {"default": ours(), "xla": ours(implementation="xla"), "plain": PLAIN}
    functions = {name: partial(case.program, each) for name, each in formulas.items()}
    return race_of(str(case), partial(drawn_inputs, case.arguments), functions, case.trained)


def of_job(case: timed_cases.Case) -> Race:
    workload = jobs.build(case._replace(memory_share=1))  # so that it makes no arrays yet
    functions = {name: f for name, f in workload.contenders.items() if "tokamax" not in name}
    trained = workload.trained * case.has_gradient
    return race_of(str(case), lambda: jobs.build(case).arrays, functions, trained)


@jax.jit
def _distance(expected: Any, found: Any) -> Array:
    """Class ids are left out, since rounding reorders classes that nearly tie."""
    pairs = zip(*map(jax.tree.leaves, (expected, found)), strict=True)
    widened = [map(jnp.float32, pair) for pair in pairs if pair[0].dtype.kind != "i"]
    return jnp.array([abs(a - b).max() / abs(a).max() for a, b in widened]).max()


def _line(title: str, inputs: Any, programs: dict[str, Any], rounds: int) -> tuple[str, ...]:
    calls, notes = {}, []
    expected = next(iter(programs.values()))(*inputs)
    for name, program in programs.items():
        try:
            distance = float(_distance(expected, program(*inputs)))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            notes.append(f"{name} out of memory")
            continue
        calls[name] = partial(program, *inputs)
        if not distance <= AGREEMENT and name != timed_cases.PLAIN_HEAD:
            notes.append(f"{name} DIFFERS by {distance:.2g}")
    del expected
    seconds = {name: statistics.median(each) for name, each in take_turns(calls, rounds).items()}
    mib = {name: programs[name].memory_analysis().temp_size_in_bytes / 2**20 for name in calls}
    own, *others = calls
    ratios = [f"{name} {seconds[name] / seconds[own]:.2f} ({mib[name]:.0f})" for name in others]
    return title, f"{1e3 * seconds[own]:.3f}", f"{mib[own]:.0f}", ", ".join(ratios + notes)


def run(races: Iterable[Race], rounds: int = 5) -> Iterator[tuple[str, ...]]:
    """All compiling ends first, because XLA tries out matmuls on the device as it compiles."""
    with ThreadPoolExecutor() as pool:
        by_text: dict[str, Any] = {}  # the default often is "xla"

        def compiling(program: jax.stages.Lowered) -> Any:
            if (text := program.as_text()) not in by_text:
                by_text[text] = pool.submit(program.compile)
            return by_text[text]

        started = [
            (race, [*map(compiling, (race.inputs, *race.programs.values()))]) for race in races
        ]
    for race, (inputs, *futures) in started:
        programs = dict(zip(race.programs, (each.result() for each in futures), strict=True))
        yield _line(race.name, inputs.result()(), programs, rounds)


def main(command: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks times", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--match", default="", help="only cases whose name contains this text")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes")
    parser.add_argument("--draws", type=int, default=12, help="how many shapes to draw")
    arguments = parser.parse_args(command)

    suites: dict[str, Iterable[Any]] = {
        "targets": cases.targets(),
        "small": cases.small(),
        "steps": cases.steps(),
        "heads": cases.heads(),
        "drawn": cases.drawn(arguments.seed, arguments.draws),
        "jobs": timed_cases.jobs_on_a_card(),
    }
    chosen = [
        (of_job if suite == "jobs" else of_count, case)
        for suite in dict.fromkeys(arguments.suite)
        for case in suites[suite]
        if arguments.match in str(case)
    ]
    if not chosen:
        parser.error(f"no case matches {arguments.match!r}")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n\n{markdown.header(COLUMNS)}")
    for line in run(race(case) for race, case in chosen):
        print(markdown.row(line), flush=True)
