"""Results as a Markdown table, a summary and a plot. A ratio above 1 is in jaxloss's favour."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import markdown
from benchmarks.cases import JOBS, JOBS_GOAL, STEPS
from benchmarks.race import Result

COLUMNS = (
    "case",
    "ms",
    "optax",
    "fastest JAX peer",
    "torch",
    "torch.compile",
    "floor",
    "temporary MiB (optax)",
    "compile s (optax)",
    "target",
)


def ratios(result: Result, name: str | None) -> list[float]:
    """A peer's time over jaxloss's, round by round."""
    if name not in result.scores:
        return []
    pairs = zip(result.scores[name].seconds, result.scores["jaxloss"].seconds, strict=True)
    return [theirs / ours for theirs, ours in pairs]


def ratio(result: Result, name: str | None) -> float | None:
    each = ratios(result, name)
    return statistics.median(each) if each else None


def fastest_jax_peer(result: Result) -> str | None:
    peers = [n for n in result.scores if n.startswith(("optax", "tokamax")) and ratios(result, n)]
    return min(peers, key=lambda name: ratio(result, name), default=None)


def _cell(result: Result, name: str | None, spread: bool = False) -> str:
    each = ratios(result, name)
    if not each:
        return ""
    return f"{ratio(result, name):.2f}" + (f" ({min(each):.2f}-{max(each):.2f})" if spread else "")


def _beside_optax(result: Result, field: str, unit: float, digits: int) -> str:
    ours, theirs = (getattr(result.scores[name], field) for name in ("jaxloss", "optax"))
    return "" if ours is None else f"{ours / unit:.{digits}f} ({theirs / unit:.{digits}f})"


def _verdict_by_yardstick(result: Result) -> str:
    case, scores = result.case, result.scores
    if case.yardstick not in scores:
        return ""
    if case.memory_share is not None:
        figure = scores["jaxloss"].temporary_bytes / scores[case.yardstick].temporary_bytes
        target, met = f"{case.memory_share:.3g}x the memory", figure <= case.memory_share
    else:
        figure = ratio(result, case.yardstick)
        target, met = f"{case.speedup:.2g}x the speed", figure >= case.speedup
    return f"{target} of {case.yardstick}: {'met' if met else 'missed'} at {figure:.2f}x"


def _verdict(result: Result) -> str:
    case, scores = result.case, result.scores
    if case.yardstick:
        return _verdict_by_yardstick(result)
    if case.memory_share is not None:
        leanest = min(scores[name].temporary_bytes for name in scores if name.startswith("optax"))
        share = scores["jaxloss"].temporary_bytes / leanest
        outcome = "met" if share <= case.memory_share else "missed"
        return f"1/{1 / case.memory_share:.0f}: {outcome} at 1/{1 / share:.0f}"
    if case.speedup is None:
        return ""
    met = [ratio(result, name) >= case.speedup for name in scores if name.startswith("optax")]
    return f"{case.speedup:g}x: " + (
        "met" if all(met) else "met in float32" if met[0] else "missed"
    )


def header() -> str:
    return markdown.header(COLUMNS)


def line(result: Result) -> str:
    seconds, fastest = result.scores["jaxloss"].seconds, fastest_jax_peer(result)
    cells = (
        str(result.case),
        f"{statistics.median(seconds) * 1e3:.4g}" if seconds else "",
        _cell(result, "optax"),
        _cell(result, fastest, spread=True)
        + (f" {fastest}" if fastest not in ("optax", None) else ""),
        *(_cell(result, name) for name in ("torch", "torch.compile", "floor")),
        _beside_optax(result, "temporary_bytes", 2**20, 1),
        _beside_optax(result, "compile_seconds", 1, 2),
        _verdict(result),
    )
    return markdown.row(cells)


def _over_jobs(results: list[Result]) -> Iterator[str]:
    """Each job counts once. Cases with ignored rows do not, since their share is the data's."""
    timed = [x for x in results if x.case.workload in JOBS and ratios(x, "optax")]
    for dtype in sorted({x.case.dtype for x in timed}):
        for title, peer in ("optax", lambda _: "optax"), ("the fastest JAX peer", fastest_jax_peer):
            by_job = defaultdict(list)
            for x in timed:
                if x.case.dtype == dtype and not x.case.ignored:
                    by_job[x.case.workload].append(ratio(x, peer(x)))
            if found := [(statistics.geometric_mean(each), job) for job, each in by_job.items()]:
                mean, (worst, where) = statistics.geometric_mean(r for r, _ in found), min(found)
                yield (
                    f"- Jobs in {dtype}, with no row ignored, against {title}: geometric mean "
                    f"{mean:.2f}x over {len(found)} jobs, the lowest {worst:.2f}x ({where}). "
                    f"The goal of {JOBS_GOAL}x is {'met' if mean >= JOBS_GOAL else 'missed'}."
                )


def summary(results: list[Result]) -> str:
    lines = list(_over_jobs(results))
    whole = [x for x in results if x.case.workload in STEPS]
    alone = [x for x in results if x.case.has_gradient and x.case.workload not in JOBS + STEPS]
    for title, among, peer in (
        ("Whole steps against the plain formula", whole, fastest_jax_peer),
        ("Value and gradient against the fastest JAX peer", alone, fastest_jax_peer),
        ("Value and gradient against torch.compile", alone, lambda _: "torch.compile"),
    ):
        found = [(r, str(x.case)) for x in among if (r := ratio(x, peer(x))) is not None]
        if found:
            mean, (worst, where) = statistics.geometric_mean(r for r, _ in found), min(found)
            behind = sum(r < 0.95 for r, _ in found)
            lines.append(
                f"- {title}: geometric mean {mean:.2f}x over "
                f"{len(found)} cases, {behind} below 0.95x, the lowest {worst:.2f}x ({where})."
            )
    if bounds := [ratio(x, "optax") / r for x in whole if (r := ratio(x, "floor"))]:
        bound = statistics.geometric_mean(bounds)
        lines.append(
            f"- With no softmax at all, those steps run at {bound:.2f}x the plain formula."
        )
    compiles = [
        result.scores["jaxloss"].compile_seconds / result.scores["optax"].compile_seconds
        for result in results
        if result.scores["jaxloss"].compile_seconds
    ]
    if compiles:
        middle, most = statistics.median(compiles), max(compiles)
        lines.append(f"- Compile time over optax's: median {middle:.1f}x, at most {most:.1f}x.")
    failures = ((result.case, *item) for result in results for item in result.failures.items())
    return "\n".join(
        lines + [f"- Not timed: {name} on {case}: {why}" for case, name, why in failures]
    )


def plot(results: list[Result], path: Path, title: str) -> None:
    timed = [result for result in results if fastest_jax_peer(result)]
    figure, axes = plt.subplots(figsize=(9, 1.6 + 0.24 * len(timed)), layout="constrained")
    for label, marker, peer in (
        ("optax in float32", "o", lambda _: "optax"),
        ("fastest JAX peer", "|", fastest_jax_peer),
        ("torch.compile", "x", lambda _: "torch.compile"),
    ):
        points = [(r, i) for i, x in enumerate(timed) if (r := ratio(x, peer(x))) is not None]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=label, zorder=2, s=60)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(timed)), [str(result.case) for result in timed], fontsize=8)
    axes.set(xlabel="jaxloss's speed over the peer's", ylim=(len(timed) - 0.5, -0.5))
    axes.set_title(title, fontsize=9)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
    plt.close(figure)
