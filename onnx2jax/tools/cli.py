"""The command line: inspect, check, run, bench and export."""

import argparse
import dataclasses
import importlib.util
import json
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import jax

from onnx2jax.errors import InputError, Onnx2JaxError, printable
from onnx2jax.frontends import formats
from onnx2jax.frontends.files import replacing
from onnx2jax.graph.static import describe
from onnx2jax.model import samples
from onnx2jax.model.convert import convert
from onnx2jax.model.model import Model, parts_of
from onnx2jax.tools import arrays, comparison, export, inspection, oracles, profile, timing

OK, FOUND_A_PROBLEM, FAILED = 0, 1, 2

_FLOATS = ["bfloat16", "float16", "float32", "float64"]
_DEFAULT = "; by default %(default)s"

Outcome = tuple[int, dict[str, Any], str]
"""An exit code, and the result as JSON data and as text."""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        # Results that go to a file or to a comparison keep the model's types.
        is_wide = args.dtype == "float64" or args.command in (_check, _run)
        with jax.enable_x64(True) if is_wide else nullcontext(), warnings.catch_warnings():
            # That advice is for callers who turned x64 on themselves.
            warnings.filterwarnings("ignore", "the input .* is float64")
            code, data, text = args.command(args)
    except Onnx2JaxError as error:
        print(f"onnx2jax: {error}", file=sys.stderr)
        code, data, text = FAILED, {"error": str(error)}, ""
    except KeyboardInterrupt:
        return 130
    if args.json or text:
        print(json.dumps(data, indent=2) if args.json else text)
    return code


def _inspect(args: argparse.Namespace) -> Outcome:
    """Show a model's inputs, outputs, weights and operators, and whether it fits in jax.jit."""
    _progress("reading and tracing the model")
    has_layers = args.layers or bool(args.depth)
    facts = inspection.inspect(args.model, _options(args), args.params, has_layers, args.depth)
    return FOUND_A_PROBLEM if facts["unsupported"] else OK, facts, inspection.as_text(facts)


def _check(args: argparse.Namespace) -> Outcome:
    """Compare with onnxruntime, TensorFlow or LiteRT, and name the first node that differs."""
    feeds = _feeds(args, _converted(args)) if args.files else None
    _progress("running the model in both runtimes")
    asked = {"tolerance": args.tolerance, "gradients": args.gradients}
    report = comparison.check(args.model, feeds, **asked, **_options(args))
    data = dataclasses.asdict(report)
    for errors in (data["errors"], data["rounding"], (data["gradients"] or {}).get("errors", {})):
        errors |= {name: None for name, error in errors.items() if not math.isfinite(error)}
    return OK if report else FOUND_A_PROBLEM, data, str(report)


def _run(args: argparse.Namespace) -> Outcome:
    """Run a model on .npy or .npz files."""
    model = _converted(args)
    feeds = _feeds(args, model)
    _progress("compiling and running")
    results = arrays.flattened(model.run(feeds, rng=jax.random.key(args.seed)))
    if args.output:
        arrays.write(results, args.output)
        kinds = {name: describe(x) for name, x in results.items()}
        text = _lines(*(f"{name}: {kind}" for name, kind in kinds.items()), f"wrote {args.output}")
        return OK, {"outputs": kinds, "file": str(args.output)}, text
    lines = (
        line for n, x in results.items() for line in (f"{n}: {describe(x)}", *str(x).split("\n"))
    )
    data = {name: arrays.as_json(x) for name, x in results.items()} if args.json else {}
    return OK, {"outputs": data}, _lines(*lines)


def _bench(args: argparse.Namespace) -> Outcome:
    """Time a model, beside the runtime that it came from if that is installed."""
    start = time.perf_counter()
    model, key = _converted(args), jax.random.key(args.seed)
    converted = time.perf_counter() - start
    _progress("compiling")
    feeds, first = samples.first_accepted(
        model.inputs, _feeds(args, model), lambda x: timing.seconds(lambda: model(x, rng=key))
    )
    functions: dict[str, Callable[[], Any]] = {"onnx2jax": lambda: model(feeds, rng=key)}
    source, graph = formats.read(args.model), parts_of(model)[0].graph
    runtime = formats.frontend_of(source).runtime
    is_unchanged = _options(args).keys() <= {"signature", "dtype", "input_shapes", "max_dims"}
    if is_unchanged and importlib.util.find_spec(runtime):
        oracle = oracles.load(args.model, source, graph, graph.outputs, args.signature, tuned=True)
        samples.first_accepted((), feeds, oracle)
        functions[runtime] = lambda: oracle(feeds)
    _progress("timing")
    calls = timing.medians(functions, args.seconds)
    inputs = {name: describe(x) for name, x in feeds.items()}
    data = {
        "inputs": inputs,
        "convert_seconds": converted,
        "first_call_seconds": first,
        "call_seconds": calls,
    }
    text = _lines(
        *(f"input {name}: {kind}" for name, kind in inputs.items()),
        f"conversion {converted:.2f} s, first call {first:.2f} s",
        *(f"{name}: {seconds * 1e3:.3f} ms a call" for name, seconds in calls.items()),
        *([f"ratio: {calls['onnx2jax'] / calls[runtime]:.2f}"] if runtime in calls else []),
    )
    if args.layers or args.depth:
        _progress("profiling")
        found = profile.profiled(parts_of(model)[0], feeds, functions["onnx2jax"], args.seconds)
        data["profile"], text = found.as_json(), f"{text}\n\n{found.as_text(args.depth)}"
    return OK, data, text


def _export(args: argparse.Namespace) -> Outcome:
    """Write a jax.export file, which runs without onnx2jax. Free dimensions stay symbolic."""
    if not importlib.util.find_spec("flatbuffers"):
        raise InputError("exporting needs flatbuffers; install onnx2jax's [export] extra")
    model = _converted(args)
    _progress("lowering")
    exported = export.export(model, args.platforms.split(","), args.constraint, args.seed)
    with replacing(args.output) as stream:
        stream.write(exported.serialize(vjp_order=int(args.gradients)))
    inputs = {s.name: describe(t) for s, t in zip(model.inputs, exported.in_avals, strict=True)}
    data = {"file": str(args.output), "platforms": exported.platforms, "inputs": inputs}
    listed = (f"input {name}: {kind}" for name, kind in inputs.items())
    return OK, data, _lines(*listed, f"wrote {args.output} for {', '.join(exported.platforms)}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"onnx2jax: {printable(message)}; see {self.prog} --help\n")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="onnx2jax",
        description="Work with an ONNX, TensorFlow or TFLite model through JAX.",
        epilog="Exit codes: 0, success; 1, unsupported operators or outputs differ; 2, an error.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[argparse.Namespace], Outcome]) -> Callable[..., Any]:
        name, text = function.__name__[1:], function.__doc__
        takes_inputs = function in (_check, _run, _bench)
        needed = "model" + " [INPUT ...]" * takes_inputs + " -o FILE" * (function is _export)
        usage = f"%(prog)s {needed} [options]"
        sub = commands.add_parser(name, help=text, description=text, usage=usage)
        sub.set_defaults(command=function)
        sub.add_argument("model", help="a file or folder, or hf://OWNER/NAME/FILE")
        if takes_inputs:
            files = "an .npz file of named arrays, NAME=FILE.npy, or .npy files in order"
            files += "; by default they are made up" * (function is not _run)
            sub.add_argument("files", nargs="*", default=[], metavar="INPUT", help=files)
        if function in (_run, _bench, _export):
            sub.add_argument("--seed", type=int, default=0, help="for random operators")
        if function in (_inspect, _bench):
            costs = "output, weights and operations" if function is _inspect else "share of a call"
            sub.add_argument("--layers", action="store_true", help=f"show each layer's {costs}")
            levels = "show so many levels of layers; with --layers alone, they fit a screen"
            sub.add_argument("--depth", type=_level, metavar="N", help=levels)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        _add_conversion_flags(sub.add_argument_group("conversion").add_argument)
        return sub.add_argument

    command(_inspect)("--params", action="store_true", help="list each weight, and its node")
    flag = command(_check)
    flag("--tolerance", type=float, default=1e-3, help=f"the largest relative L2 error{_DEFAULT}")
    flag("--gradients", action="store_true", help="also compare with finite differences")
    flag = command(_run)
    flag("-o", "--output", type=Path, metavar="FILE", help="write the outputs as .npz or .npy")
    flag = command(_bench)
    flag("--seconds", type=float, default=2, help=f"how long to time each runtime{_DEFAULT}")
    flag = command(_export)
    flag("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    flag("--platforms", default="cpu,cuda,tpu", help=f"where it can run{_DEFAULT}")
    flag("--constraint", action="append", default=[], help="on sizes, such as 'length <= 512'")
    flag("--gradients", action="store_true", help="include the gradient for the inputs")
    # Only a command's own parser lets input files follow its flags.
    if argv and argv[0] in commands.choices:
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv or ["--help"])


def _level(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not '{text}'")
    return int(text)


def _add_conversion_flags(flag: Callable[..., Any]) -> None:
    def pair(parse: Callable[[str], Any]) -> dict[str, Any]:
        def name_and_value(text: str) -> tuple[str, Any]:
            try:
                name, value = text.rsplit("=", 1)
                return name, parse(value)
            except ValueError:
                raise argparse.ArgumentTypeError(f"cannot read '{text}' as NAME=VALUE") from None

        return {"type": name_and_value, "action": "append", "default": []}

    def dims(text: str) -> list[Any]:
        items = (item.strip() for item in text.split(",") if item.strip())
        return [int(d) if d.lstrip("-").isdigit() else None if d == "?" else d for d in items]

    flag("--outputs", nargs="+", metavar="TENSOR", help="cut the graph at these tensors")
    flag("--inputs", nargs="+", metavar="TENSOR", help="start the graph at these tensors")
    flag("--shape", **pair(dims), metavar="NAME=DIMS", help="replace a shape: x=batch,3,224,224")
    flag("--constant", **pair(json.loads), metavar="NAME=JSON", help="fix an input: sr=16000")
    flag("--max-dim", **pair(int), metavar="DIM=N", help="bound a dimension: length=512 or x:1=512")
    flag("--max-size", **pair(int), metavar="TENSOR=N", help="pad a size that depends on data")
    flag("--max-loop-iterations", type=int, metavar="N", help="pad the rows of open-ended loops")
    flag("--dtype", choices=_FLOATS, help="the type of products, or float64 for everything")
    flag("--signature", help="which signature of a SavedModel or a TFLite file")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("outputs", "inputs", "max_loop_iterations", "dtype", "signature")
    pairs = {"input_shapes": args.shape, "constants": args.constant, "max_sizes": args.max_size}
    places = [re.fullmatch(r"(.+):(-?\d+)", name) or name for name, _ in args.max_dim]
    keys = [key if isinstance(key, str) else (key[1], int(key[2])) for key in places]
    pairs["max_dims"] = [(key, size) for key, (_, size) in zip(keys, args.max_dim, strict=True)]
    options = {name: getattr(args, name) for name in names}
    options |= {name: dict(items) for name, items in pairs.items() if items}
    return {name: value for name, value in options.items() if value is not None}


def _converted(args: argparse.Namespace) -> Model:
    _progress("converting")
    return convert(args.model, **_options(args))


def _feeds(args: argparse.Namespace, model: Model) -> dict[str, Any]:
    return arrays.read(args.files, [spec.name for spec in model.inputs])


def _lines(*lines: str) -> str:
    return "\n".join(map(printable, lines))


def _progress(step: str) -> None:
    if sys.stderr.isatty():
        print(f"{step}...", file=sys.stderr, flush=True)
