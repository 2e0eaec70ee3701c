"""Shares the time of a call among a model's layers, from JAX's profiler."""

import re
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from onnx2jax.graph.graph import Node
from onnx2jax.model import layers, summary
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.layers import Layer
from onnx2jax.model.node_costs import locator, measured
from onnx2jax.runtime.blocks import runs_in
from onnx2jax.tools import instructions
from onnx2jax.transforms.repetition import SCOPE

MOST_CALLS = 20
"""A profile keeps every operation of every call."""

BAR = 24

_CALL = "onnx2jax call"


class Span(NamedTuple):
    """One run of an instruction of a compiled program, in nanoseconds."""

    start: float
    end: float
    program: str  # Its name and number, as in `jit_f(3)`.
    instruction: str


class Profile(NamedTuple):
    """The mean seconds of a call: in all, by layer, and in what could not be attributed."""

    seconds: float
    root: Layer
    unattributed: dict[str, float]

    def as_json(self) -> dict[str, Any]:
        return {
            "call_seconds": self.seconds,
            "attributed_share": self.root.costs.seconds / self.seconds,
            "unattributed_seconds": self.unattributed,
            "layers": [layer.as_json(is_timed=True) for layer in self.root.parts],
        }

    def as_text(self, depth: int | None) -> str:
        def cells(name: str, seconds: float) -> list[str]:
            return [name, f"{seconds * 1e3:.3f}", f"{seconds / self.seconds:.1%}"]

        root = layers.to_depth(self.root, depth) if depth else self.root
        room = summary.SCREEN - 2 - len(self.unattributed)
        shown = None if depth else layers.shown_parts(root, room, lambda costs: costs.seconds)
        rows = [(summary.title(*row), row[1].costs.seconds) for row in layers.rows(root, shown)]
        rows += [("all layers", root.costs.seconds)]
        rows += [(f"not attributed: {what}", x) for what, x in self.unattributed.items()]
        lines = summary.aligned([["layer", "ms", "share"], *(cells(*row) for row in rows)], left=1)
        bars = ["", *("#" * round(BAR * seconds / self.seconds) for _, seconds in rows)]
        return "\n".join(f"{line}  {bar}".rstrip() for line, bar in zip(lines, bars, strict=True))


def profiled(
    blueprint: Blueprint, feeds: Mapping[str, Any], call: Callable[[], Any], budget: float
) -> Profile:
    """The profile of a `call` that has been compiled, from about `budget` seconds of calls."""
    recording = _recorded(call, budget)
    spans, times = _quicker_calls(recording)
    programs = instructions.in_profile(recording, {span.program for span in spans})

    def instruction(span: Span) -> instructions.Instruction:
        return programs.get(span.program, {}).get(span.instruction, instructions.UNKNOWN)

    entries = measured(blueprint, summary.fed(blueprint.graph, feeds)).entries
    owners, unnamed = _owners(blueprint), 0.0
    seconds: dict[Node, float] = defaultdict(float)
    for span, nanoseconds in _shares(spans, lambda span: instruction(span).holds_others).items():
        nodes, share = owners(instruction(span).stack), nanoseconds / 1e9 / len(times)
        unnamed += 0 if nodes else share
        for node in nodes:
            seconds[node] += share / len(nodes)
    root = layers.tree_of(
        x._replace(costs=x.costs._replace(seconds=seconds[x.node])) for x in entries
    )
    whole = sum(times) / len(times)
    outside = max(whole - root.costs.seconds - unnamed, 0)
    return Profile(
        whole, root, {"XLA's own copies and loops": unnamed, "Python and waiting": outside}
    )


def _recorded(call: Callable[[], Any], budget: float) -> bytes:
    """What JAX's profiler writes for some calls."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, True
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            deadline = time.perf_counter() + budget
            for _ in range(MOST_CALLS):
                with jax.profiler.TraceAnnotation(_CALL):
                    jax.block_until_ready(call())
                if time.perf_counter() > deadline:
                    break
        (file,) = Path(folder).rglob("*.xplane.pb")
        return file.read_bytes()


def _quicker_calls(recording: bytes) -> tuple[list[Span], list[float]]:
    """The instructions and the seconds of the quicker half of the calls, the least disturbed."""
    data = jax.profiler.ProfileData.from_serialized_xspace(recording)
    with warnings.catch_warnings():
        # jaxlib warns of its own iterators, and aborts if warnings are errors.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        events = [x for plane in data.planes for line in plane.lines for x in line.events]
        spans = list(_spans(events))
    calls = sorted((x for x in events if x.name == _CALL), key=lambda x: x.duration_ns)
    calls = calls[: (len(calls) + 1) // 2]
    kept = [
        span._replace(end=min(span.end, x.end_ns))
        for x in calls
        for span in spans
        if x.start_ns <= span.start < x.end_ns
    ]
    return kept, [x.duration_ns / 1e9 for x in calls]


def _spans(events: list[Any]) -> Iterator[Span]:
    started, ends = [], {}
    for event in events:
        if "hlo_op" in (stats := dict(event.stats)):
            started.append((event, stats))
        elif event.name.startswith("end: ") and "_c" in stats:
            # A CPU's instruction that other threads finish has a second event for its end.
            ends[stats["_c"]] = event.start_ns
    for event, stats in started:
        end = max(event.end_ns, ends.get(stats.get("_p"), 0))
        program = f"{stats.get('hlo_module')}({stats.get('program_id')})"
        yield Span(event.start_ns, end, program, stats["hlo_op"])


def _shares(spans: list[Span], holds_others: Callable[[Span], bool]) -> dict[Span, float]:
    """Each span's time. Those that run at once share it, and a loop gets what its body leaves."""
    spans = [span for span in spans if span.end > span.start]
    edges = sorted((at, at == span.start, i) for i, span in enumerate(spans) for at in span[:2])
    shares: dict[Span, float] = defaultdict(float)
    running: dict[int, Span] = {}
    before = 0.0
    for at, is_start, index in edges:
        working = [x for x in running.values() if not holds_others(x)] or [*running.values()][-1:]
        for span in working:
            shares[span] += (at - before) / len(working)
        if is_start:
            running[index] = spans[index]
        else:
            del running[index]
        before = at
    return shares


def _owners(blueprint: Blueprint) -> Callable[[str], list[Node]]:
    """A function from a name stack to its node, or to that node in each block of a run."""
    locate, repeats = locator(blueprint.graph.walk()), dict[Node, list[Node]]()
    for program in (blueprint.program, blueprint.frozen.program):
        for column in (x for run in runs_in(program.graph) for x in zip(*run.blocks, strict=True)):
            nodes = [node for x in column if (node := locate(x.label))]
            repeats |= {node: nodes[i:] for i, node in enumerate(nodes)}

    def owners(stack: str) -> list[Node]:
        node, run = locate(stack), re.search(SCOPE.format(r"(\d+)"), stack)
        return repeats.get(node, [node])[: int(run[1]) if run else 1] if node else []

    return owners
