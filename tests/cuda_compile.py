"""Compiling for NVIDIA GPUs on a machine that has none.

This needs the packages jax-cuda13-plugin, jax-cuda13-pjrt and nvidia-cuda-nvcc. A test passes a
module-level function to `in_subprocess`, and that function places its arguments on `gpus()`.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import topologies

HAS_CUDA_COMPILER = importlib.util.find_spec("jax_cuda13_plugin") is not None
needs_compiler = pytest.mark.skipif(not HAS_CUDA_COMPILER, reason="needs JAX's CUDA plugin")
_RESULT_MARK = "result of the subprocess: "


class Card(NamedTuple):
    name: str
    major: int
    multiprocessors: int
    shared_kib: int
    l2_mib: int
    bytes_per_second: int


H100 = Card("NVIDIA H100 80GB HBM3", 9, 132, 227, 50, 3_352_320_000_000)
A100 = Card("NVIDIA A100-SXM4-80GB", 8, 108, 163, 40, 2_039_000_000_000)
B200 = Card("NVIDIA B200", 10, 148, 227, 126, 7_672_000_000_000)


def _description(card):
    features = "feature_extension: ACCELERATED_FEATURES" if card.major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {card.major} {features} }}
          core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {card.shared_kib << 10}
          shared_memory_per_core: {card.shared_kib + 1 << 10}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          l2_cache_size: {card.l2_mib << 20} device_memory_size: {79 << 30}
          memory_bandwidth: {card.bytes_per_second}
        }}"""


def gpus(count=1, card=H100):
    """Devices that can be compiled for and not run on."""
    topology = topologies.get_topology_desc(
        "gpus", "cuda", target_config=_description(card), topology=f"1x1x{count}"
    )
    return np.array(topology.devices)


def compile_for_gpu(function, *arguments, card=H100, **jit_options):
    """`function` compiled for one card. Arguments need only shapes and dtypes."""
    placed = jax.NamedSharding(jax.sharding.Mesh(gpus(1, card), ("gpu",)), jax.P())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments
    )
    return jax.jit(function, **jit_options).lower(*arguments).compile()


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
