"""Giving an example its input, and reading what it prints."""

import re

import pytest

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def figures_after(label, output):
    """The decimal numbers on the line that starts with `label`."""
    line = re.search(rf"^{label}(.*)", output, re.MULTILINE)[1]
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def error_of(example, *arguments):
    with pytest.raises(SystemExit) as stopped:
        example.main([str(argument) for argument in arguments])
    assert re.fullmatch(r"error: [^\n]+", stopped.value.code)
    return stopped.value.code
