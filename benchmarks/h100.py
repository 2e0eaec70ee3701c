"""XLA's own GPU compiler for an H100, which needs `jax[cuda13]` but no GPU. It runs nothing."""

import math
import re
from functools import cache

import jax
from jax.experimental import topologies

# The figures of an H100 SXM, by the names of XLA's GpuDeviceInfoProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "max_blocks_per_multiprocessor": 32,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{a}": 2**n - 1 for a, n in zip("xyz", (31, 16, 16), strict=True)},
    **{f"{part}_version": '"13.2.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.23.0"',
    "cub_version": '"3.1.2"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


@cache
def mesh(count=1):
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {fields} }}'
    found = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{count}")
    return jax.sharding.Mesh(found.devices, "devices")


def compiled(function, *args, **options):
    """The arguments are pytrees of arrays, or of their types."""
    whole = jax.NamedSharding(mesh(), jax.P())
    types = jax.eval_shape(lambda *args: args, *args)
    jitted = jax.jit(function, in_shardings=whole, out_shardings=whole, **options)
    return jitted.lower(*types).compile()


def copies(program):
    """How many kernels do nothing but move the elements of an array of over 4,096."""
    moves = {"parameter", "bitcast", "transpose", "copy", "tuple"}
    bodies = re.findall(r"^%(?:fused|wrapped)\S* .*?^}", program.as_text(), re.S | re.M)
    steps = (re.findall(r" = (?:\w+\[([\d,]*)\]\S*|\(.*?\)) ([\w-]+)\(", b) for b in bodies)
    return sum(all(op in moves for _, op in s) and _elements(s[0][0]) > 4096 for s in steps)


def _elements(dims):
    return math.prod(int(n) for n in dims.split(",") if n)
