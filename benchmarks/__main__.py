"""Times onnx2jax beside other runtimes on a CPU, each with its defaults, and prints ratios."""

import argparse
import importlib
from pathlib import Path

import jax

SECTIONS = ["calls", "gradients", "keras", "litert", "loops", "scale", "streams"]
OPTIONAL = ["converters", "generation", "gpu_programs", "large_model", "operators", "tuning"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"{SECTIONS} by default, or {OPTIONAL}")
    parser.add_argument("-k", nargs="+", default=[""], help="only rows whose name has one of these")
    parser.add_argument("--offline", action="store_true", help="leave out the published models")
    parser.add_argument("--models", nargs="+", type=Path, default=[], help="language models")
    parser.add_argument("--seconds", type=float, default=2, help="to time each side of each row")
    args = parser.parse_args()
    if unknown := set(args.sections) - {*SECTIONS, *OPTIONAL}:
        parser.error(f"unknown sections {sorted(unknown)}")
    args.selects = lambda name: any(part in name for part in args.k)

    print(f"JAX {jax.__version__}")
    with jax.default_device(jax.devices("cpu")[0]):
        for section in args.sections or SECTIONS:
            print(f"\n## {section}\n")
            importlib.import_module(f"benchmarks.{section}").run(args)


if __name__ == "__main__":
    main()
