"""NVIDIA cards to compile for on a machine that has none. Nothing can run on them."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

HAS_CUDA_COMPILER = importlib.util.find_spec("jax_cuda13_plugin") is not None
MISSING_COMPILER = (
    "compiling for a GPU needs JAX's CUDA plugin, though no GPU: pip install "
    f"jax-cuda13-plugin=={jax.__version__} jax-cuda13-pjrt=={jax.__version__} nvidia-cuda-nvcc"
)


class Card(NamedTuple):
    name: str
    major: int
    multiprocessors: int
    shared_kib: int
    l2_mib: int
    bytes_per_second: int

    @property
    def model(self) -> str:
        return self.name.split()[1].partition("-")[0]


H100 = Card("NVIDIA H100 80GB HBM3", 9, 132, 227, 50, 3_352_320_000_000)
A100 = Card("NVIDIA A100-SXM4-80GB", 8, 108, 163, 40, 2_039_000_000_000)
B200 = Card("NVIDIA B200", 10, 148, 227, 126, 7_672_000_000_000)


def _description(card: Card) -> str:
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


def gpus(count: int = 1, card: Card = H100) -> np.ndarray:
    """Devices that can be compiled for and not run on."""
    topology = topologies.get_topology_desc(
        "gpus", "cuda", target_config=_description(card), topology=f"1x1x{count}"
    )
    return np.array(topology.devices)


def compile_for_gpu(
    function: Callable[..., Any], *arguments: Any, card: Card = H100, **jit_options: Any
) -> jax.stages.Compiled:
    """`function` compiled for one card. Arguments need only shapes and dtypes."""
    placed = jax.NamedSharding(jax.sharding.Mesh(gpus(1, card), ("gpu",)), jax.P())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments
    )
    return jax.jit(function, **jit_options).lower(*arguments).compile()


@contextlib.contextmanager
def as_if_on(card: Card, count: int = 1) -> Iterator[np.ndarray]:
    """Makes `"auto"` and Mosaic choose as in a process with `count` such cards, and yields them."""
    devices = gpus(count, card)
    # JAX's caches are not keyed by the local devices, so a trace would outlive its card.
    jax.clear_caches()
    try:
        with (
            mock.patch("jax.local_devices", lambda *_, **__: list(devices)),
            mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (card.major, 0)),
        ):
            yield devices
    finally:
        jax.clear_caches()
