"""The on-hardware command, as far as it can run without hardware."""

import json

import jax
import pytest

import jaxloss
from jaxloss.selfcheck import peers
from jaxloss.selfcheck.__main__ import main

SMALL = ["--small", "--implementation", "gpu_interpret"]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_checks_and_times_in_the_interpreter(tmp_path, capsys):
    assert main([*SMALL, "--output", str(tmp_path / "results")]) == 0
    *checks, race = records(tmp_path / "results")
    assert [0 < check["error"] <= 1 for check in checks] == [True] * 4
    assert set(race["milliseconds"]) == {"kernel", "xla", "jax.nn", "copy"}
    assert "5 passed, 0 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("softmax", "message"),
    [
        (lambda x, where, **_: jax.nn.softmax(x, where=where) * 1.02, "times the allowed error"),
        (lambda x, **_: x * float("nan"), "inf times"),
        (lambda x, **_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_reports_a_wrong_kernel(monkeypatch, capsys, softmax, message):
    monkeypatch.setattr(jaxloss, "softmax", softmax)
    assert main([*SMALL, "--only", "check softmax"]) == 1
    assert message in capsys.readouterr().out


def test_keeps_its_results_when_time_runs_out(tmp_path, capsys):
    assert (
        main([*SMALL, "--only", "softmax", "--minutes", "0", "--output", str(tmp_path / "r")]) == 1
    )
    assert len(records(tmp_path / "r")) == 1
    assert "1 passed, 0 failed, 1 left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no GPU or TPU"),
        ([*SMALL, "--only", "nothing"], "no case's name"),
        ([*SMALL, "--output", "."], "cannot write"),
    ],
)
def test_says_why_it_cannot_run(capsys, arguments, message):
    if not arguments and jax.default_backend() != "cpu":
        pytest.skip("this machine has an accelerator")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_missing_peers_are_left_out(monkeypatch):
    monkeypatch.setattr(peers, "missing_peers", lambda: ["optax", "torch"])
    assert peers.jax_peers("cross_entropy") == {}
    with peers.TorchPeer([(8, 8)]) as torch_peer:
        assert torch_peer.times() == {}
