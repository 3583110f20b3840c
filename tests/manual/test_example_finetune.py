"""The fine-tuning example on a tiny random GPT-2 in a folder, and what it says of bad input."""

import json

import finetune
import gpt2
import pytest
from example_runs import ENCODINGS, error_of, figures_after
from tiny_gpt2 import CONFIG, CONTEXT, write_model

PAIR = '{"prompt": "say", "answer": "yes no"}\n'


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path)
    (tmp_path / "pairs.jsonl").write_text(f"{PAIR}\n" * 3, encoding="utf-8-sig", newline="\r\n")
    return tmp_path


def options(folder):
    return [f"--model={folder}", f"--pairs={folder / 'pairs.jsonl'}"]


def test_it_scores_a_long_text_learns_the_answer_and_saves_the_model(folder, capsys):
    text, tuned = folder / "text.txt", folder / "tuned"
    text.write_text("yes no " * 20)
    training = ["--steps=60", "--learning-rate=0.03", f"--save={tuned}"]
    finetune.main([*options(folder), f"--text={text}", *training])
    output = capsys.readouterr().out

    assert "over 40 tokens" in output
    assert figures_after("Held-out answers before", output)[0] > 3
    assert figures_after("Held-out answers after", output)[0] < 1.1
    assert "say -> 'yes no'" in output
    model = gpt2.load_model(str(tuned))
    params = gpt2.load_params(model)
    assert finetune.greedy_answer(model, params, model.encode("say"), CONTEXT) == "yes no"


def test_only_answers_are_labelled_each_after_the_token_before_it():
    batch = finetune.to_batch([finetune.Pair([7, 8, 9], [1, 2]), finetune.Pair([7], [3, 4])], 4)
    assert batch.tokens.tolist() == [[7, 8, 9, 1], [7, 3, 0, 0]]
    assert batch.labels.tolist() == [[-100, -100, 1, 2], [3, 4, -100, -100]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", json.dumps({"model_type": "llama"}), "has model_type='llama', but"),
        ("config.json", json.dumps(CONFIG | {"tie_word_embeddings": False}), "embeddings=False"),
        ("config.json", json.dumps(CONFIG | {"n_head": None}), "a number for n_head"),
        ("config.json", json.dumps(CONFIG | {"n_layer": 2}), "holds h.1.attn.c_attn.bias"),
        ("config.json", json.dumps(CONFIG | {"eos_token_id": 5}), "6 tokens, but embeds only 5"),
        ("config.json", "[]", "config.json is not a JSON object"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("model.safetensors", "cut short", "model.safetensors is not a safetensors file"),
        ("pairs.jsonl", PAIR + PAIR.replace("say", "say " * 15), "line 2: 17 tokens, but"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_a_one_line_error(name, content, message, folder):
    (folder / name).write_text(content)
    assert message in error_of(finetune, *options(folder))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_pairs_read_the_same_in_every_encoding(encoding, tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text('{"prompt": "Où?", "answer": "à Noël"}\n' + PAIR, encoding=encoding)
    assert finetune.read_records(path) == [
        (f"{path}, line 1", "Où?", "à Noël"),
        (f"{path}, line 2", "say", "yes no"),
    ]


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr(gpt2, "snapshot_download", lambda *_, **__: pytest.fail("downloaded"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "pairs.jsonl: No such file"),
        ("\0\0", "pairs.jsonl is not text"),
        (PAIR, "at least two pairs"),
        (f"{PAIR}\nsay,yes", "line 3: need one JSON object a line"),
        ('{"prompt": "say", "answer": 4}', 'line 1: need an object whose "prompt"'),
        (PAIR.replace("yes", r"\ud83d"), r"line 1: a \u escape gives only half"),
    ],
    ids=["missing", "binary", "one pair", "not JSON", "not strings", "half an emoji"],
)
def test_bad_pairs_are_refused_before_any_download(content, message, tmp_path, no_download):
    path = tmp_path / "pairs.jsonl"
    if content is not None:
        path.write_text(content)
    assert message in error_of(finetune, "--pairs", path)


def test_a_missing_folder_gets_a_one_line_error(tmp_path):
    assert "neither a folder nor a model" in error_of(finetune, "--model", tmp_path / "missing")


def test_saving_over_a_folder_is_refused_before_any_download(tmp_path, no_download):
    assert "already exists" in error_of(finetune, "--save", tmp_path)
