"""A small run of the sharding example."""

import re

import sharding
from example_runs import error_of, figures_after


def test_every_layout_learns_as_one_device_does(capsys):
    sharding.main(["--steps=8", "--batch=256", "--classes=512"])
    _, *reports = capsys.readouterr().out.split("\n\n")
    assert len(reports) == 5
    for report in reports:
        first, last, difference = figures_after("  loss", report)
        assert last < first - 0.3
        assert difference < 1e-4
    heads = [re.search(r"head \[64, (\d+)\]", report)[1] for report in reports]
    assert heads == ["512", "512", "64", "128", "512"]
    assert ["all-reduce" in report for report in reports] == [False, True, True, True, True]


def test_sizes_that_the_devices_do_not_divide():
    assert "multiples of 8" in error_of(sharding, "--classes=100")
