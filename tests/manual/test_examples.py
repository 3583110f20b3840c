"""Small runs of the language-model and graph examples, and what they say of bad input."""

import gzip
import subprocess
import sys
from pathlib import Path

import common
import graphs
import node_classification
import numpy as np
import pytest
import train_lm
from example_runs import ENCODINGS, error_of, figures_after

import jaxloss


@pytest.mark.smoke
def test_the_language_model_beats_the_unigram_model(capsys):
    train_lm.main(["--steps", "60", "--batch", "256", "--vocabulary", "300"])
    output = capsys.readouterr().out
    perplexity, unigram_perplexity = figures_after("perplexity", output)
    assert perplexity < 0.8 * unigram_perplexity
    assert len(figures_after("jaxloss", output)) == len(figures_after("optax", output)) == 2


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
    "spaced",
    [
        pytest.param("हिन्दी एक भाषा है", id="Hindi"),
        pytest.param("தமிழ் மொழி", id="Tamil"),
        pytest.param("ที่นี่ ดี", id="Thai"),
        pytest.param("كَتَبَ الْوَلَدُ", id="Arabic"),
        pytest.param("שָׁלוֹם עוֹלָם", id="Hebrew"),
        pytest.param("\u1eb9\u0300k\u1ecd\u0301 n'\u1eb9\u0300", id="Yoruba"),
        pytest.param("\U00011025\U0001102b\U00011046\U0001102b", id="Brahmi"),
        pytest.param("می\u200cروم بیرون", id="Persian non-joiner"),
        pytest.param("ශ්\u200dරී ලංකා", id="Sinhala joiner"),
        pytest.param("അവന്\u200d വന്നു", id="Malayalam final joiner"),
        pytest.param("\u182c\u1820\u1837\u180e\u1820", id="Mongolian"),
    ],
)
def test_words_with_marks_and_joiners_stay_whole(spaced):
    words = spaced.split()
    assert train_lm.split_words(f"({spaced}),") == ["(", *words, "),"]


@pytest.mark.parametrize(
    ("text", "spaced"),
    [
        ("Don't re-run 'x_1'... it's 3.5%!", "don't re - run ' x_1 '... it's 3 . 5 %!"),
        ("I \u2764\ufe0fit", "i \u2764\ufe0f it"),
        ("hy\u00adphen\u2060ated", "hyphenated"),
    ],
)
def test_english_is_split_into_words_and_runs_of_punctuation(text, spaced):
    assert train_lm.split_words(text) == spaced.split()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        "é",
        "café",
        "£5",
        "that was €20 in the morning",
        "déjà vu!",
        "¿Qué año?",
        "Größe\nund Maß\n",
        "Þórður á Íslandi",
        "It\u2019s “only” €5, or £4…",
        "# coding: cp1252\nnaïve",
        pytest.param("plain words " * 30000 + "Œuvre", id="one accent at the end"),
    ],
)
def test_a_text_reads_the_same_in_every_encoding(text, encoding, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert common.read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_byte_order_mark_is_not_part_of_the_text(encoding, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\ufeffहिन्दी\nभाषा", encoding=encoding, newline="\r")
    assert common.read_text(path) == "हिन्दी\nभाषा"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "text.txt: No such file"),
        (b" \n", "text.txt is empty"),
        (gzip.compress(b"words " * 200, mtime=0), "it holds binary data"),
        ("हिन्दी भाषा".encode()[:-1], "unexpected end of data at byte 28"),
        (bytes(64), "text.txt is not text in UTF-8"),
        ("हिन्दी भाषा".encode("utf-16-le"), "UTF-16 with a byte-order mark: it holds NUL"),
        (b"only three words", "at least 100 words, got 3"),
        (str(list(range(200))).replace(",", "").encode(), "vocabulary is empty"),
    ],
    ids=[
        "missing",
        "empty",
        "compressed",
        "cut short",
        "zeros",
        "unmarked utf-16",
        "short",
        "no repeats",
    ],
)
def test_a_bad_text_gets_a_one_line_error(content, message, tmp_path):
    text = tmp_path / "text.txt"
    if content is not None:
        text.write_bytes(content)
    assert message in error_of(train_lm, text)


EXAMPLES_MODULES = ["chardet", "matplotlib", "optax", "sklearn", "tqdm"]
FINETUNE_MODULES = ["huggingface_hub", "safetensors", "tokenizers"]


def run_without(modules, example, *arguments):
    """In a new process, since this one has already imported the modules."""
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules})); "
        f"runpy.run_module({example!r}, run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=Path(common.__file__).parent,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "example", ["distill", "finetune", "node_classification", "sharding", "train_lm"]
)
def test_help_needs_no_extra(example):
    result = run_without(EXAMPLES_MODULES + FINETUNE_MODULES, example, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("usage:")


@pytest.mark.parametrize(
    ("example", "module", "extra"),
    [
        ("finetune", "tokenizers", "finetune"),
        ("finetune", "optax", "finetune"),
        ("node_classification", "matplotlib", "examples"),
        ("node_classification", "sklearn", "examples"),
        ("sharding", "optax", "examples"),
        ("train_lm", "chardet", "examples"),
    ],
)
def test_a_run_without_its_extra_says_what_to_install(example, module, extra):
    result = run_without([module], example)
    assert result.returncode == 1
    assert result.stderr == (
        f'error: {module} is missing; in the jaxloss checkout, run: pip install -e ".[{extra}]"\n'
    )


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
