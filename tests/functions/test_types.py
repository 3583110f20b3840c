"""A type checker passes a user's right lines and catches the planted mistakes."""

import inspect
import re
import typing

import pytest
from mypy import api

import jaxloss

PROGRAM = """
from typing import assert_type

import jax
import jaxloss
from jax import Array
from jaxloss import Implementation, MeshLayout, Reduction, RowScores, RowStats, Strategy


def own(x: Array, layout: MeshLayout | None = None) -> Array:
    return jaxloss.softmax(x, layout=layout)


def focal(scores: RowScores, data: None) -> Array:
    scores.log_probs  # mistake
    return scores.log_prob * scores.entropy


def step(x: Array, w: Array, y: Array, flag: bool, mesh: jax.sharding.Mesh) -> None:
    reduction: Reduction = "sum"
    strategy: Strategy = "memory"
    implementation: Implementation = "xla"
    assert_type(jaxloss.cross_entropy(x, y, reduction=reduction, axis=(0, 1)), Array)
    assert_type(jaxloss.cross_entropy(x, y, return_stats=flag), Array | tuple[Array, RowStats])
    assert_type(jaxloss.linear_cross_entropy(x, w, y, strategy=strategy, z_loss=1e-4), Array)
    assert_type(jaxloss.linear_log_probs(x, w, y, implementation=implementation), Array)
    assert_type(jaxloss.linear_log_probs(x, w, y, return_entropy=True), tuple[Array, Array])
    assert_type(jaxloss.log_probs(x, y, where=w, return_entropy=True), tuple[Array, Array])
    assert_type(jaxloss.linear_top_k(x, w, 5, exclude=y, dtype="bfloat16"), tuple[Array, Array])
    assert_type(jaxloss.linear_row_loss(focal, x, w, y, chunk_size=64), Array)
    assert_type(jaxloss.linear_row_loss(focal, x, w, y, has_aux=True)[0], Array)
    assert_type(jaxloss.distillation_loss(x, x, labels=y, return_stats=True)[1], RowStats)
    assert_type(jaxloss.linear_distillation_loss(x, w, x, w, labels=y, label_weight=x), Array)
    loss, stats = jaxloss.linear_cross_entropy(x, w, y, return_stats=True)
    assert_type(stats.logsumexp, Array)
    assert_type(jaxloss.Metrics.from_stats(stats), jaxloss.Metrics)
    parallel = jaxloss.parallelize(jaxloss.cross_entropy, mesh, MeshLayout("data"))
    assert_type(parallel(x, y, return_stats=True), tuple[Array, RowStats])
    assert_type(jaxloss.parallelize(own, mesh, MeshLayout("data"))(x), Array)

    stats.log_sum_exp  # mistake
    jaxloss.cross_entropy(x, y, return_stats=True).sum()  # mistake
    jaxloss.linear_log_probs(x, w, y, return_entropy=True).mean()  # mistake
    jaxloss.cross_entropy(x, y, reduction="average")  # mistake
    jaxloss.cross_entropy(x, y, smoothing=0.1)  # mistake
    jaxloss.linear_cross_entropy(x, w, y, strategy="fast")  # mistake
    jaxloss.linear_log_probs(x, w, y, z_loss=1e-4)  # mistake
    jaxloss.log_probs(x, y, exclude=y)  # mistake
    jaxloss.linear_top_k(x, w, y)  # mistake
    jaxloss.linear_row_loss(x, w, y, focal)  # mistake
    jaxloss.linear_row_loss(focal, x, w, y, has_aux=True).sum()  # mistake
    jaxloss.softmax(x, implementation="triton")  # mistake
    jaxloss.Metrics.from_stats(loss)  # mistake
    jaxloss.nll_loss(x, y, layout="data")  # mistake
"""


def test_just_the_planted_mistakes_are_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report, errors, _ = api.run(["--follow-imports=silent", "-c", PROGRAM])
    reported = {int(line) for line in re.findall(r"^<string>:(\d+): error", report, re.MULTILINE)}
    planted = {i for i, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# mistake")}
    assert reported == planted, re.sub(".*: note: .*\n", "", report + errors)


OVERLOADED = ["cross_entropy", "log_probs", "distillation_loss"]


@pytest.mark.parametrize(
    "name", [*OVERLOADED, *map("linear_{}".format, OVERLOADED), "linear_row_loss"]
)
def test_overloads_take_every_argument(name):
    function = getattr(jaxloss, name)
    overloads = typing.get_overloads(function)
    assert overloads
    for overload in overloads:
        declared = typing.get_type_hints(overload)
        (keywords,) = typing.get_args(declared.pop("options"))
        names = declared.keys() - {"return"} | keywords.__optional_keys__
        assert names == inspect.signature(function).parameters.keys()
        assert typing.get_type_hints(keywords).items() <= typing.get_type_hints(function).items()
