"""Compiling for NVIDIA GPUs on a machine that has none.

This needs the packages jax-cuda13-plugin, jax-cuda13-pjrt and nvidia-cuda-nvcc. A test passes a
module-level function to `in_subprocess`, and that function places its arguments on `gpus()`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.cards import A100, B200, H100, HAS_CUDA_COMPILER, as_if_on, compile_for_gpu, gpus

__all__ = ["A100", "B200", "H100", "as_if_on", "compile_for_gpu", "gpus"]

needs_compiler = pytest.mark.skipif(not HAS_CUDA_COMPILER, reason="needs JAX's CUDA plugin")
_RESULT_MARK = "result of the subprocess: "


class Finished(NamedTuple):
    result: object
    log: str  # everything printed, with ptxas's report on each Mosaic kernel


def in_subprocess(function, *arguments, timeout=600):
    """Call a test module's `function` with JSON arguments, and return its JSON result.

    A fresh process keeps an abort in the compiler from ending the test run.
    """
    code = (
        f"import json, {function.__module__} as module\n"
        f"result = module.{function.__name__}(*json.loads({json.dumps(arguments)!r}))\n"
        f"print('\\n' + {_RESULT_MARK!r} + json.dumps(result))"
    )
    paths = [str(Path(__file__).parent), *sys.path]
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout
    result = done.stdout.rpartition(_RESULT_MARK)[2].splitlines()[0]
    return Finished(json.loads(result), done.stdout)


def spilled_bytes(log):
    """From each mention of spills in ptxas's reports."""
    return [int(count) for count in re.findall(r"(\d+) bytes spill stores", log)]
