"""Check the Pallas kernels against a float64 reference on this machine, and time them."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxloss.selfcheck import accuracy, speed
from jaxloss.selfcheck.peers import TorchPeer, missing_peers

_NO_ACCELERATOR = (
    "jaxloss.selfcheck: JAX sees no GPU or TPU here. To try the kernels on the CPU, run\n"
    "    python -m jaxloss.selfcheck --small --implementation gpu_interpret"
)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxloss.selfcheck", description=__doc__)
    add = parser.add_argument
    add("--implementation", default="pallas", choices=["pallas", "gpu_interpret", "tpu_interpret"])
    add("--small", action="store_true", help="a few tiny cases, as the interpreters need")
    add("--only", default="", metavar="TEXT", help="only the cases whose names contain this")
    add("--output", type=Path, metavar="FILE", help="write each result here as a line of JSON")
    add("--minutes", type=float, default=7.0, help="start no case after this long (default 7)")
    arguments = parser.parse_args(argv)
    if arguments.implementation != "pallas" and not arguments.small:
        parser.error("the interpreters are too slow for the full sizes: add --small")
    return arguments


def _results(
    checks: list[accuracy.Check], races: list[speed.Race], implementation: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case's line of text and its record."""
    # PyTorch compiles in a process of its own while the checks run.
    with TorchPeer([race.shape for race in races if race.against_torch]) as torch_peer:
        for index, record in enumerate(accuracy.run_all(checks, implementation)):
            yield accuracy.HEADING * (index == 0) + accuracy.describe(record), record
        torch_times = torch_peer.times()
    for index, record in enumerate(speed.run_all(races, implementation, torch_times)):
        yield speed.HEADING * (index == 0) + speed.describe(record), record


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 if all is right, 1 if a case failed or was left out, 2 if none can run."""
    arguments = _arguments(argv)
    deadline = time.monotonic() + 60 * arguments.minutes
    device = jax.local_devices()[0]
    if arguments.implementation == "pallas" and device.platform == "cpu":
        print(_NO_ACCELERATOR, file=sys.stderr)
        return 2
    checks = [case for case in accuracy.cases(arguments.small) if arguments.only in case.name]
    races = [case for case in speed.cases(arguments.small) if arguments.only in case.name]
    total = len(checks) + len(races)
    if not total:
        print(f"jaxloss.selfcheck: no case's name contains {arguments.only!r}", file=sys.stderr)
        return 2
    try:
        output = open(arguments.output or os.devnull, "w", buffering=1)  # noqa: SIM115
    except OSError as error:
        print(
            f"jaxloss.selfcheck: cannot write {arguments.output}: {error.strerror}", file=sys.stderr
        )
        return 2

    setting = {"device": device.device_kind, "jax": jax.__version__}
    print(f"{device.device_kind}, JAX {jax.__version__}, {arguments.implementation}")
    for peer in missing_peers():
        print(f"{peer} is not installed, so it is left out")
    done = failed = 0
    with output:
        for line, record in _results(checks, races, arguments.implementation):
            print(line, flush=True)
            print(json.dumps(setting | record), file=output)
            done, failed = done + 1, failed + (record["failure"] is not None)
            if time.monotonic() > deadline:
                break
    print(f"\n{done - failed} passed, {failed} failed, {total - done} left out for lack of time")
    return int(failed > 0 or done < total)


if __name__ == "__main__":
    # JAX's usual three quarters of the card would leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.65")
    sys.exit(main())
