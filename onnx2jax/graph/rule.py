"""`Rule`: how to compute an operator, and the facts about it that several modules read."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

Parameter = inspect.Parameter
Fact = TypeVar("Fact")

FactTable = dict[object, Fact]
"""A fact by `Rule.key`. The one module that reads it defines the table, and frontends fill it."""

Kind = Literal[
    "add", "subtract", "negate", "multiply", "divide", "reciprocal", "power", "sqrt", "rsqrt",
    "periodic", "softmax", "matmul", "conv", "batch_norm", "instance_norm",
    "identity", "transpose", "quantize", "dequantize", "bitcast",
]  # fmt: skip
"""A "conv" takes `(x, w[M, ...], bias)`. A "batch_norm" takes `(x, scale, bias, mean, variance)`
and `epsilon`, `spatial` and `training_mode`. A "transpose" has `perm` as an input or attribute."""


@dataclass(frozen=True, eq=False)
class Rule:
    """How to compute an operator: `function(*inputs, **attributes)`, and facts about it.

    An omitted input is `None`. Several outputs are a tuple, and a sequence is a list. A function
    whose first parameter is `ctx` also gets the tracer's `Context`. Inputs are JAX arrays, except
    as the fields below say; they name inputs by the function's parameters.
    """

    function: Callable[..., Any]
    # Stands for the rule in every `FactTable`. A copy keeps it, and so keeps the original's facts.
    key: object = field(default_factory=object)

    # How the interpreter calls the function.

    # Inputs that arrive as NumPy values, read between stages if need be.
    static: Collection[str] = ()
    # Inputs that arrive as NumPy values when they happen to be known, still 64 bits wide.
    maybe_static: Collection[str] = ()
    # Inputs that may make a fault. Known integers arrive as NumPy, to be checked while tracing.
    checks: Collection[str] = ()
    # Inputs that are quantised, and may arrive as `Codes`.
    codes: Collection[str] = ()
    # For an input, the `preparation` that the function applies to it. The preparation's further
    # parameters are named after the inputs and attributes that it needs.
    prepare: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # Shape arithmetic: given only NumPy inputs, the function computes with NumPy.
    folds: bool = False
    # The function looks only at its inputs' shapes.
    shape_only: bool = False
    # The function runs between stages, on NumPy values, strings and maps. A predicate on the node
    # may decide this, where an attribute asks for strings.
    host: bool | Callable[[Any], bool] = False
    # The outputs whose size depends on data (see `Context.trim`): their indices, or a function
    # from the node and the names of the tensors that shapes alone decide to those indices.
    sized: Sequence[int] | Callable[[Any, Collection[str]], Sequence[int]] = ()
    # The function depends on the exact float type of its inputs, so 16 bits are not widened for it.
    typed: bool = False
    # The function has matrix products or convolutions, which `dtype=` narrows.
    product: bool = False
    # The products keep all digits, whatever `dtype=` and the device's default precision.
    exact: bool = False
    # The user wrote the function, so it may do anything.
    foreign: bool = False

    # What several passes and analyses know the operator by.

    kind: Kind | None = None
    # Each output element depends only on the same element of the broadcast inputs.
    elementwise: bool = False
    # The function keeps the rank, and treats all axes alike but the one that `axis` names.
    along_axis: bool = False
    # The function takes and gives [N, C, *S] arrays, but computes with the channels last.
    spatial: bool = False
    # For a cast: from the attributes to the new type.
    casts_to: Callable[[Mapping[str, Any]], Any] | None = None
    # For a choice: from the first input's value and the attributes to the subgraph that runs.
    chooses: Callable[..., Any] | None = None
    # Inputs whose weights no optimiser may move, such as statistics and quantisation scales.
    buffers: Collection[str] = ()
    # The gradient is by design not the slope of the values.
    own_gradient: bool = False
    # The position of the first output's twin, after the operator's own outputs, or a function from
    # the node to that position.
    twin_at: int | Callable[[Any], int | None] | None = None
    # The inputs on whose codes the function acts as it would on floats.
    passes_codes: slice | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def takes_context(self) -> bool:
        return next(iter(self.signature.parameters), None) == "ctx"

    @cached_property
    def attributes(self) -> frozenset[str]:
        parameters = self.signature.parameters.values()
        return frozenset(p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY)

    @cached_property
    def _positional(self) -> tuple[str, ...]:
        keywords = (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
        names = tuple(p.name for p in self.signature.parameters.values() if p.kind not in keywords)
        return names[self.takes_context :] or ("",)

    @property
    def may_narrow(self) -> bool:
        return self.product and not self.exact

    @property
    def looks_up(self) -> bool:
        """Whether the function takes indices, and so may read only a few entries of a table."""
        return not {"indices", "ids"}.isdisjoint([*self.checks, *self.maybe_static])

    def on_host(self, node: Any) -> bool:
        return self.host(node) if callable(self.host) else self.host

    def slot(self, index: int) -> str:
        """The parameter that receives an input."""
        return self._positional[min(index, len(self._positional) - 1)]
