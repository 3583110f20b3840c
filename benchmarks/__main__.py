"""Times jaxloss beside its peers and the floor, and writes a table and a plot.

`python -m benchmarks counts` instead counts what programs compiled for a GPU move and send, and
`python -m benchmarks times` times those programs on a card.
"""

import argparse
import contextlib
import importlib
import logging
import os
import re
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import jax

from benchmarks import cases, report, times
from benchmarks.counts import command as counts
from benchmarks.race import race

SUITES = ("targets", "sweep", "scaling", "jobs", "drawn", "steps")
# XLA maps large buffers afresh in each call. With these, glibc keeps them as other allocators do.
KEEPING_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "20000000000",
    "MALLOC_ARENA_MAX": "1",
}
KEEPS_MEMORY = KEEPING_MEMORY.items() <= os.environ.items()


def setting() -> str:
    def described(package: str) -> str:
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"{package} missing"

    packages = ", ".join(map(described, ("jax", "optax", "tokamax", "torch")))
    allocator = "freed memory kept" if KEEPS_MEMORY else "default allocator"
    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {allocator}; {packages}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--match", default="", help="only cases whose name this expression finds")
    parser.add_argument("--skip", nargs="+", choices=("tokamax", "torch", "floor"), default=())
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender gets")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes")
    parser.add_argument("--draws", type=int, default=12, help="how many shapes to draw")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--keep-memory", action="store_true", help="have glibc reuse freed memory")
    arguments = parser.parse_args()
    if arguments.keep_memory and not KEEPS_MEMORY:  # glibc reads them as a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEPING_MEMORY)
    jax.config.update("jax_num_cpu_devices", 2)  # for the sharded cases
    logging.getLogger("absl").setLevel(logging.ERROR)  # tokamax warns at every new shape
    if "tokamax" not in arguments.skip:
        # Importing it later would make the first case compile again while it is timed.
        with contextlib.suppress(Exception):  # each case reports why it cannot be imported
            importlib.import_module("tokamax")

    suites = {
        "targets": [*cases.targets(), *cases.by_allocator(KEEPS_MEMORY)],
        "sweep": cases.sweep(),
        "scaling": cases.scaling(),
        "jobs": cases.jobs(),
        "drawn": cases.drawn(arguments.seed, arguments.draws),
        "steps": cases.steps(arguments.seed, arguments.draws),
    }
    chosen = [c for s in arguments.suite for c in suites[s] if re.search(arguments.match, str(c))]
    if not chosen:
        parser.error(f"no case matches {arguments.match!r}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / "results.md").open("w", encoding="utf-8", buffering=1) as table:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=table)

        write(f"{setting()}\n\n{report.header()}")
        results = []
        for case in chosen:
            results.append(race(case, arguments.rounds, arguments.skip))
            write(report.line(results[-1]))
        write(f"\n{report.summary(results)}")
    report.plot(results, arguments.out / "results.png", setting())


if __name__ == "__main__":
    commands = {"counts": counts.main, "times": times.main}
    if sys.argv[1:] and sys.argv[1] in commands:
        commands[sys.argv[1]](sys.argv[2:])
    else:
        main()
