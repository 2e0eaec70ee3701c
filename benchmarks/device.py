"""Runs the tests that matter on a GPU, and then the benchmark beside PyTorch, with no network.

    python -m benchmarks.device results.md

It needs pytest, pytest-xdist, onnxruntime, PyTorch and transformers. Each step has a share of the
time, and the file grows by a row at a time, so a step that is cut short keeps what it has measured.
"""

import argparse
import os
import signal
import subprocess
import sys
import time

TESTS = """
    tests/backend/test_suite.py tests/transforms tests/model/test_frozen.py tests/model/test_lora.py
    tests/sizes/test_padded.py tests/decoding/test_decoder.py tests/runtime/test_precision.py
    tests/numerics/test_loops.py tests/numerics/quantized
    tests/frontends/onnx/test_straight_through.py
"""
# Several processes share the device, and the tests' oracles multiply in full float32.
SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("output", help="the Markdown file to write")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument("--seconds", type=float, default=570, help="for all the steps together")
    args = parser.parse_args()

    benchmark = ["benchmarks", "--device", args.device, "--offline", "--seconds", "0.3"]
    tests = ["pytest", "-q", "--tb=line", "-n", "auto", "--maxprocesses=8", *TESTS.split()]
    steps = [(tests, 0.35), ([*benchmark, "calls"], 0.75), ([*benchmark, "gradients"], 1)]
    environment = {**os.environ, **SETTINGS, "JAX_PLATFORMS": "cuda,cpu"}
    environment |= {"JAX_PLATFORMS": "cpu"} if args.device == "cpu" else {}
    start, codes = time.monotonic(), []
    with open(args.output, "w", buffering=1) as output:
        for command, share in steps:
            limit = start + share * args.seconds - time.monotonic()
            fence = "```\n" * (command is tests)
            output.write(fence)
            codes.append(run(command, environment, output, limit))
            output.write(f"\n{fence}")
            if codes[-1]:
                outcome = "ran out of time" if codes[-1] < 0 else "failed"
                output.write(f"**This step {outcome}.**\n\n")
    print(f"wrote {args.output} in {time.monotonic() - start:.0f} s")
    return any(codes)


def run(command, environment, output, seconds):
    print(f"{' '.join(command)[:70]}...", flush=True)
    process = subprocess.Popen(
        [sys.executable, "-m", *command], env=environment, stdout=output, start_new_session=True
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return -1
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
