"""What programs compiled for a GPU move, launch and send, beside the plain formula."""

import pytest
from cuda_compile import in_subprocess, needs_compiler

from benchmarks.counts import cases, mesh_cases
from benchmarks.counts.measure import cards_for, measure

pytestmark = [pytest.mark.cuda_compiler, needs_compiler]

CASES = {str(case): case for case in (*cases.targets(), *cases.small(), *mesh_cases.mesh())}
# The other cases repeat these at further sizes, and are left to the benchmark command.
MAIN = [
    "attention weights",
    "log_softmax 16384x16384 bfloat16",
    "loss of a cast",
    "cross_entropy 16384x16384",
    "fused head 12288",
    "fused head 65536",
    "256x1000 float32",
    "in_shardings alone",
    "reduced head",
    "split classes",
    "cast head",
    "shared axis",
    "Explicit FSDP",
    "whole head",
]
NAMES = [name for name in CASES if any(text in name for text in MAIN)]


def missed_targets():
    """Of each case. One process takes them all, since starting one costs more than most cases."""
    return {
        name: [
            f"{target.measure} on the {result.card.model}: {misses}, not {target.share}"
            for result in (measure(CASES[name], card) for card in cards_for(CASES[name]))
            for target in result.targets
            if (misses := result.misses(target))
        ]
        for name in NAMES
    }


def test_the_main_cases_meet_their_targets(subtests):
    assert all(any(text in name for name in NAMES) for text in MAIN)
    for name, missed in in_subprocess(missed_targets).result.items():
        with subtests.test(name):
            assert not missed, "; ".join(missed)
