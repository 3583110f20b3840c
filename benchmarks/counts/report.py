"""Counts as Markdown tables. A share below 1 is in jaxloss's favour."""

from benchmarks.counts.case import Measure, Target
from benchmarks.counts.measure import IMPLEMENTATIONS, Result

LEGEND = (
    "Counts for one device, read from programs that were compiled and not run. Cells of three "
    'give implementation="xla" / the default / the plain formula. * marks the Pallas kernel.'
)


def columns(on_mesh: bool) -> tuple[str, ...]:
    shares = "moved, xla", "moved, default", "plain MiB"
    sent = ("sent MiB",) * on_mesh
    return "case", "card", *shares, "kernels", *sent, "temporary MiB", "target"


def _mib(size: int) -> str:
    return f"{size / 2**20:.0f}" if size >= 10 * 2**20 or not size else f"{size / 2**20:.2f}"


def _of_three(result: Result, measure: Measure) -> str:
    values = (getattr(each, measure) for each in (*result.ours.values(), result.plain))
    return " / ".join(map(str if measure == "kernels" else _mib, values))


def _verdict(result: Result, target: Target) -> str:
    misses = ", ".join(f"{name} {share:.2f}" for name, share in result.misses(target).items())
    whose = " by default" if target.default_on else ""
    return f"{target.measure} {target.share:g}{whose}: " + (
        f"missed ({misses})" if misses else "met"
    )


def line(result: Result) -> tuple[str, ...]:
    moved = (
        f"{result.share(name, 'moved'):.2f}{'*' * result.ours[name].has_kernel}"
        for name in IMPLEMENTATIONS
    )
    return (
        str(result.case),
        result.card.model,
        *moved,
        _mib(result.plain.moved),
        _of_three(result, "kernels"),
        *([_of_three(result, "sent")] if result.case.split else []),
        _of_three(result, "temporaries"),
        "; ".join(_verdict(result, target) for target in result.targets),
    )


def summary(results: list[Result]) -> str:
    met = [not result.misses(target) for result in results for target in result.targets]
    return f"{sum(met)} of {len(met)} targets met."
