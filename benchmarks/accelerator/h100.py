"""An H100 that can only be compiled for. The figures are those of XLA's specs for the SXM card."""

from typing import Any

from jax.experimental import topologies

from bcl_jax.common.errors import UserError

BYTES_PER_SECOND = 3_352_320_000_000
TF32_FLOPS = 132 * 4 * 256 * 2 * 1.83e9
"""Cores, tensor cores in each, their multiply-adds per cycle, and their clock."""

_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": BYTES_PER_SECOND,
    "device_memory_size": 84_942_979_072,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
}


def devices() -> list[Any]:
    """Needs JAX's CUDA plugin and `ptxas`, but no driver."""
    limits = " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    capability = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    target = f'platform_name: "CUDA" gpu_device_info {{ {limits} {capability} }}'
    try:
        return topologies.get_topology_desc(
            "h100", "cuda", target_config=target, topology="1x1x1"
        ).devices
    except NotImplementedError:
        raise UserError(
            "There is no GPU, and compiling for one needs JAX's CUDA plugin. "
            "benchmarks/accelerator/README.md says how to install it."
        ) from None
