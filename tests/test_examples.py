"""Small runs of the language-model and graph examples, and what they say of bad input."""

import common
import graphs
import node_classification
import numpy as np
import pytest
import train_lm
from conftest import needs_interpreters
from example_runs import error_of, figures_after

import jaxloss


@pytest.mark.smoke
def test_the_language_model_beats_the_unigram_model(capsys):
    train_lm.main(["--steps", "60", "--batch", "256", "--vocabulary", "300"])
    output = capsys.readouterr().out
    perplexity, unigram_perplexity = figures_after("perplexity", output)
    assert perplexity < 0.8 * unigram_perplexity
    assert len(figures_after("jaxloss", output)) == len(figures_after("optax", output)) == 2


@needs_interpreters
def test_the_gpu_kernel_trains_a_users_text_as_xla_does(tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(train_lm.python_reference()[:2000], encoding="utf-8")
    sizes = [f"--{name}={size}" for name, size in train_lm.INTERPRETED_SIZES.items()]
    results = []
    for options in (["--implementation=gpu_interpret"], ["--implementation=xla", *sizes]):
        train_lm.main([str(text), *options])
        results.append(figures_after("perplexity", capsys.readouterr().out))
    assert results[0] == pytest.approx(results[1], abs=0.1)


def test_the_compared_losses_are_the_same_function():
    sampler = np.random.default_rng(0)
    hidden, embedding, bias = (sampler.normal(size=shape) for shape in [(2, 3, 4), (9, 4), 9])
    arrays = hidden, embedding, np.array([[1, -100, 8], [-100, 0, 3]])
    fused = jaxloss.linear_cross_entropy(*arrays, bias=bias, transpose_head=True)
    assert float(common.optax_head_loss(*arrays, bias)) == pytest.approx(float(fused), rel=1e-5)


def test_words_do_not_depend_on_how_the_text_was_saved(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Cafe\u0301\u00a0isn\u2019t\r\nopen...", encoding="utf-8-sig")
    assert train_lm.split_words(common.read_text(text)) == ["caf\u00e9", "isn't", "open", "..."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "text.txt: No such file"),
        (b" \n", "text.txt is empty"),
        ("caf\u00e9 au lait".encode("cp1252"), "text.txt is not UTF-8"),
        ("words".encode("utf-16-le"), "text.txt is not UTF-8"),
        (b"only three words", "at least 100 words, got 3"),
        (str(list(range(200))).replace(",", "").encode(), "vocabulary is empty"),
    ],
    ids=["missing", "empty", "cp1252", "utf-16", "short", "no repeats"],
)
def test_a_bad_text_gets_a_one_line_error(content, message, tmp_path):
    text = tmp_path / "text.txt"
    if content is not None:
        text.write_bytes(content)
    assert message in error_of(train_lm, text)


def test_an_implementation_that_cannot_run_says_why():
    assert "'pallas'" in error_of(train_lm, "--implementation=pallas", "--words=200", "--batch=8")


def test_a_size_must_be_positive(capsys):
    with pytest.raises(SystemExit):
        train_lm.main(["--steps=0"])
    assert "--steps: must be positive" in capsys.readouterr().err


# Two rings of five nodes, whose one labelled node each is all that tells their class.
RINGS = {
    "features": np.eye(10, dtype=np.uint8),
    "labels": np.array([0, 0, 0, 0, -1, 1, 1, 1, 1, 1]),
    "edges": np.array([range(10), [1, 2, 3, 4, 0, 6, 7, 8, 9, 5]]),
    "split": np.array([0, 1, 2, 2, 3] * 2),
}


def graph_file(folder, **changes):
    arrays = {name: array for name, array in (RINGS | changes).items() if array is not None}
    np.savez(folder / "graph.npz", **arrays)
    return folder / "graph.npz"


@pytest.mark.smoke
def test_the_graph_network_matches_optax_and_saves_a_plot(tmp_path, capsys):
    plot = tmp_path / "curves.png"
    node_classification.main(["--seeds=1", "--epochs=60", f"--plot={plot}"])
    output = capsys.readouterr().out
    assert figures_after("jaxloss", output) == pytest.approx(
        figures_after("optax", output), abs=0.2
    )
    assert min(figures_after("jaxloss", output)[::2]) > 80
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_splitting_the_nodes_unevenly_over_devices_changes_nothing(tmp_path, monkeypatch):
    curves = []
    monkeypatch.setattr(
        node_classification, "save_plot", lambda *plotted: curves.append(plotted[2])
    )
    for devices in (1, 4):
        options = [f"--graph={graph_file(tmp_path)}", f"--devices={devices}"]
        node_classification.main([*options, "--seeds=1", "--epochs=50"])
    whole, split = (final.compute() for final in curves)
    np.testing.assert_array_equal(split["count"], [2, 2, 4])
    np.testing.assert_array_equal(split["accuracy"], 1)
    np.testing.assert_allclose(split["loss"], whole["loss"], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        *((name, None, f"no array '{name}'") for name in graphs.Graph._fields),
        ("features", np.ones(10), "'features' must have shape [nodes, features], got [10]"),
        ("features", np.full((10, 2), np.nan), "'features' must hold finite numbers, got nan"),
        ("features", np.zeros((10, 2)), "'features' has no value other than 0"),
        ("labels", np.zeros(9, int), "'labels' must have shape [10], got [9]"),
        ("labels", np.zeros(10), "'labels' must hold integers, got float64"),
        ("labels", np.full(10, -1), "'labels' must hold class ids from 0 for used nodes, got -1"),
        ("edges", RINGS["edges"].T, "'edges' must have shape [2, edges], got [10, 2]"),
        ("edges", RINGS["edges"] + 1, "'edges' must hold node ids from 0 to 9, got 10"),
        ("split", np.arange(10), "'split' must hold codes from 0 to 3, got 4"),
        ("split", np.full(10, 3), "'split' has no training node"),
    ],
)
def test_a_bad_array_is_named(name, array, message, tmp_path):
    path = graph_file(tmp_path, **{name: array})
    assert message in error_of(node_classification, "--graph", path)


def test_an_unreadable_graph_file_is_named(tmp_path):
    path = tmp_path / "graph.npz"
    assert "graph.npz: No such file" in error_of(node_classification, "--graph", path)
    path.write_text("0,1\n")
    assert "graph.npz is not an .npz file" in error_of(node_classification, "--graph", path)


def test_too_many_devices_says_how_to_get_them():
    assert "JAX_NUM_CPU_DEVICES=99" in error_of(node_classification, "--devices=99")
