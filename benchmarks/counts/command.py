"""Counts the bytes that jaxloss and the plain formula move, launch and send on NVIDIA cards.

The programs are compiled and never run, so no GPU is needed.
"""

import argparse
from collections.abc import Sequence

import jax

from benchmarks import cards, markdown
from benchmarks.counts import cases, mesh_cases, report
from benchmarks.counts.measure import cards_for, measure
from benchmarks.counts.reader import UnknownTripCountError

SUITES = ("targets", "small", "steps", "drawn", "mesh")
MODELS = (cards.A100.model, cards.H100.model)


def main(command: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks counts", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--match", default="", help="only cases whose name contains this text")
    parser.add_argument("--card", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes")
    parser.add_argument("--draws", type=int, default=12, help="how many shapes to draw")
    arguments = parser.parse_args(command)

    suites = {
        "targets": cases.targets(),
        "small": cases.small(),
        "steps": cases.steps(),
        "drawn": cases.drawn(arguments.seed, arguments.draws),
        "mesh": mesh_cases.mesh(),
    }
    chosen = {
        suite: [
            (case, card)
            for case in suites[suite]
            for card in cards_for(case)
            if arguments.match in str(case) and card.model in arguments.card
        ]
        for suite in dict.fromkeys(arguments.suite)
    }
    if not any(chosen.values()):
        parser.error(f"no case for {' or '.join(arguments.card)} matches {arguments.match!r}")
    if not cards.HAS_CUDA_COMPILER:
        parser.exit(1, f"error: {cards.MISSING_COMPILER}\n")
    # The plugin would otherwise look for a card, and fail where there is none.
    jax.config.update("jax_platforms", "cpu")

    print(f"JAX {jax.__version__}. {report.LEGEND}")
    results, uncounted = [], []
    for suite, pairs in chosen.items():
        if pairs:
            print(f"\n## {suite}\n\n{markdown.header(report.columns(suite == 'mesh'))}")
        for case, card in pairs:
            try:
                results.append(measure(case, card))
            except UnknownTripCountError as error:
                uncounted.append(f"Not counted: {case} on the {card.model}: {error}.")
            else:
                print(markdown.row(report.line(results[-1])), flush=True)
    print("", report.summary(results), *uncounted, sep="\n")
