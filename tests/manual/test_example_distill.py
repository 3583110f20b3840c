"""The distillation example on two tiny random GPT-2s, and what it says of bad input."""

import json

import distill
import gpt2
import jax
import numpy as np
import pytest
from example_runs import error_of, figures_after
from tiny_gpt2 import TOKENIZER, WORDS, write_model


@pytest.fixture
def arguments(tmp_path):
    write_model(teacher := tmp_path / "teacher", seed=1)
    write_model(student := tmp_path / "student")
    text = tmp_path / "text.txt"
    text.write_text(" ".join(np.random.default_rng(0).choice(WORDS[2:], 1000)))
    return [str(text), f"--teacher={teacher}", f"--student={student}", "--length=8", "--top-k=3"]


def test_the_held_out_divergence_falls(arguments, capsys):
    distill.main([*arguments, "--tokens=650", "--epochs=4", "--learning-rate=0.03"])
    output = capsys.readouterr().out

    assert "first 512 tokens, holding out the next 128" in output
    (before,), (after,) = (figures_after(f"Held-out.*{x}", output) for x in ("before", "after"))
    assert after < before / 4
    assert len(figures_after("jaxloss", output)) == len(figures_after("unfused", output)) == 2


def test_the_held_out_tokens_follow_all_the_training_tokens():
    train, held_out = distill.split(list(range(65)), batch=2, length=3)
    assert sorted(train.flat) == list(range(48))
    assert list(held_out.flat) == list(range(48, 60))


@pytest.mark.parametrize("loss", [distill.fused_loss, distill.unfused_loss])
def test_the_rest_is_one_more_class_and_may_round_to_zero(loss):
    teacher, student = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.4, 0.2, 0.3])
    batch = distill.Batch(None, np.log(teacher[None, :2]), np.array([[3, 0]]))
    run = jax.jit(jax.value_and_grad(lambda logits: loss(logits[None], np.eye(4), batch)))

    expected = teacher @ np.log(teacher / [0.3, 0.1, 0.6])
    assert run(np.log(student))[0] == pytest.approx(expected, rel=1e-5)
    value, gradient = run(np.array([0.0, -200, -200, 0]))
    assert np.isfinite([value, *gradient]).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "text.txt: No such file"),
        ("", "text.txt is empty"),
        ("\0\0", "text.txt is not text"),
        ("To be.", "too short at 6 bytes: need 1,024 tokens"),
    ],
    ids=["missing", "empty", "binary", "short"],
)
def test_a_bad_text_is_refused_before_any_download(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(gpt2, "snapshot_download", lambda *_, **__: pytest.fail("downloaded"))
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_text(content)
    assert message in error_of(distill, path)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--batch=100", "too short at 1,000 tokens: need 1,600"),
        ("--tokens=63", "--tokens is 63: need 64"),
        ("--top-k=6", "the vocabulary has 5 tokens"),
        ("--length=17", "the models take 16 tokens"),
    ],
)
def test_bad_sizes_are_refused_before_any_weights_load(option, message, arguments, monkeypatch):
    monkeypatch.setattr(gpt2, "load_params", lambda _: pytest.fail("loaded"))
    assert message in error_of(distill, *arguments, option)


def test_the_models_must_share_a_vocabulary(arguments, tmp_path):
    (tmp_path / "student/tokenizer.json").write_text(json.dumps(TOKENIZER).replace("yes", "aye"))
    assert "different vocabularies" in error_of(distill, *arguments)
