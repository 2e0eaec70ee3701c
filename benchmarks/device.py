"""Runs the tests that matter on a GPU, and then races PyTorch there, with no network.

    python -m benchmarks.device results.md

It needs pytest, pytest-xdist, onnxruntime, PyTorch and transformers, 16 cores, 30 GB of disk and
80 GB on the GPU. The file grows by a row at a time, so a run that is cut short keeps its results.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

from benchmarks import device_rows, report

TESTS = """
    tests/backend/test_suite.py tests/transforms tests/model/test_frozen.py tests/model/test_lora.py
    tests/sizes/test_padded.py tests/decoding/test_decoder.py tests/runtime/test_precision.py
    tests/numerics/test_loops.py tests/numerics/quantized
    tests/frontends/onnx/test_straight_through.py
"""
FEW_TESTS = "tests/numerics/test_platforms.py"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("output", help="the Markdown file to write")
    parser.add_argument("-k", nargs="+", default=[""], help="only 'tests', or the rows named so")
    parser.add_argument("--small", action="store_true", help="a few tiny rows, on the CPU")
    parser.add_argument("--seconds", type=float, default=1200, help="for the whole run")
    args = parser.parse_args()

    # Several processes share the device.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = "cpu" if args.small else "cuda,cpu"
    end = time.monotonic() + args.seconds
    rows = device_rows.SMALL if args.small else device_rows.ROWS
    rows = {name: row for name, row in rows.items() if any(part in name for part in args.k)}
    with open(args.output, "w", buffering=1) as output, contextlib.redirect_stdout(output):
        has_passed = not any(part in "tests" for part in args.k) or run_tests(args.small, end)
        has_raced = race(rows, "cpu" if args.small else "cuda", end)
    print(f"wrote {args.output}")
    return not (has_passed and has_raced)


def run_tests(is_small, end):
    tests = [FEW_TESTS] if is_small else ["-n", "auto", "--maxprocesses=16", *TESTS.split()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--optimised", *tests]
    # The tests' oracles multiply in full float32.
    settings = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    print("```")
    with subprocess.Popen(command, env=settings, stdout=sys.stdout) as process:
        try:
            process.wait(end - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then sums up what it has run.
    print("```\n")
    return process.returncode == 0


def race(rows, device, end):
    """Prints the table. PyTorch's side of all rows compiles at once; then each row runs alone."""
    context, started, is_whole = multiprocessing.get_context("spawn"), {}, True
    for name, row in rows.items():
        ours, theirs = context.Pipe()
        started[name] = ours, context.Process(target=serve, args=(row, device, theirs))
        started[name][1].start()
        theirs.close()
    are_ready = {name: answer(pipe, end) for name, (pipe, _) in started.items()}
    report.header("Row", *device_rows.COLUMNS)
    for name, (pipe, process) in started.items():
        if are_ready[name]:
            pipe.send("go")
        cells = are_ready[name] and answer(pipe, end)
        report.row(name, *(cells or ["failed" if time.monotonic() < end else "ran out of time"]))
        is_whole &= bool(cells)
        process.join(10 if cells else 0)
        process.kill()
    return is_whole


def serve(row, device, pipe):
    with row(device) as measure:
        pipe.send("ready")
        pipe.recv()
        pipe.send(measure())


def answer(pipe, end):
    """A row's next message, or `None` if its process has failed or the time is up."""
    with contextlib.suppress(EOFError):
        return pipe.recv() if pipe.poll(max(end - time.monotonic(), 0)) else None


if __name__ == "__main__":
    sys.exit(main())
