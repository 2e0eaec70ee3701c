"""`Rule`: how to compute an operator, and the facts that the rest of the package goes by."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

Parameter = inspect.Parameter

Kind = Literal[
    "add", "subtract", "negate", "multiply", "divide", "reciprocal", "power", "sqrt", "rsqrt",
    "periodic", "softmax", "matmul", "conv", "batch_norm",
    "identity", "transpose", "quantize", "dequantize", "bitcast",
]  # fmt: skip
"""A "conv" takes `(x, w[M, ...], bias)`. A "batch_norm" takes `(x, scale, bias, mean, variance)`
and `epsilon`, `spatial` and `training_mode`. A "transpose" has `perm` as an input or attribute."""


class Dense(NamedTuple):
    """How a node multiplies its first input by a matrix. After that it adds at most a bias."""

    transposed: bool = False  # The matrix arrives as [outputs, inputs].
    x_transposed: bool = False
    scale: float = 1.0
    matrix: int = 1  # This and the grids are positions among the node's inputs.
    unpacked: tuple[int, int] | None = None  # [inputs, outputs], if the matrix has another shape.
    # The scale and zero point of the first input and of the result, if those are codes.
    x_grid: tuple[int, ...] = ()
    y_grid: tuple[int, ...] = ()
    flattens: bool = False  # The first input is reshaped to rows of the matrix's depth.
    gives_sums: bool = False  # Its inputs are codes, and later nodes apply their scales.


@dataclass(frozen=True, eq=False)
class Rule:
    """How to compute an operator: `function(*inputs, **attributes)`, and facts about it.

    An omitted input is `None`. Several outputs are a tuple, and a sequence is a list. A function
    whose first parameter is `ctx` also gets the tracer's `Context`. Inputs are JAX arrays, except
    as the fields below say; they name inputs by the function's parameters.
    """

    function: Callable[..., Any]
    since: int = 1
    # Inputs that arrive as NumPy values, read between stages if need be.
    static: Collection[str] = ()
    # Those of them that arrive traced where no value can be read, as inside the caller's jit.
    static_if_readable: Collection[str] = ()
    # Those of them where a float that was cast from a symbolic size arrives as that size.
    counts: Collection[str] = ()
    # Inputs that arrive as NumPy values when they happen to be known, still 64 bits wide.
    maybe_static: Collection[str] = ()
    # Inputs that may make a fault. Known integers arrive as NumPy, to be checked while tracing.
    checks: Collection[str] = ()
    # Inputs whose weights no optimiser may move, such as statistics and quantisation scales.
    buffers: Collection[str] = ()
    # Inputs whose weights are learnt even when they have a single element.
    learnt: Collection[str] = ()
    # Shape arithmetic: given only NumPy inputs, the function computes with NumPy.
    folds: bool = False
    # The function looks only at its inputs' shapes.
    shape_only: bool = False
    # Each output element depends only on the same element of the broadcast inputs.
    elementwise: bool = False
    # The function keeps the rank, and treats all axes alike but the one that `axis` names.
    along_axis: bool = False
    # It takes and gives [N, C, *S] arrays, but computes with the channels last.
    spatial: bool = False
    # It has matrix products or convolutions, which `dtype=` narrows. Unless `learnt` names some,
    # all its weights are learnt.
    product: bool = False
    # Its products keep all digits, whatever `dtype=` and the device's default precision.
    exact: bool = False
    # The function runs between stages, on NumPy values, strings and maps. A function of the node
    # may decide this, where an attribute asks for strings.
    host: bool | Callable[[Any], bool] = False
    # The outputs whose size depends on data (see `Context.trim`): their indices, or a function
    # from the node and the names of the tensors that shapes alone decide to those indices.
    sized: Sequence[int] | Callable[[Any, Collection[str]], Sequence[int]] = ()
    # For an input, the `preparation` that the function applies to it. Its further parameters are
    # named after the inputs and attributes that it needs.
    prepare: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # Stands in for the function where the result is a "matmul"'s right factor. It may be `Packed`.
    as_factor: Callable[..., Any] | None = None
    # What it computes, for the rewrites and analyses that look for a pattern.
    kind: Kind | None = None
    # From the attributes, and the shape of its second input, to how it is a dense layer.
    dense: Callable[[Mapping[str, Any], tuple[int, ...]], Dense | None] | None = None
    # From the attributes to the type that it converts its input to.
    casts_to: Callable[[Mapping[str, Any]], Any] | None = None
    # From its first input's value and the attributes to the subgraph whose results it gives.
    chooses: Callable[..., Any] | None = None
    # Inputs where a weight with one value throughout is a mere filling, and is not learnt.
    filled: Collection[str] = ()
    # The function depends on the exact float type of its inputs, so 16 bits are not widened for it.
    typed: bool = False
    # From the attributes to how many tokens a cache among its inputs holds, if it slides.
    window: Callable[[Mapping[str, Any]], int | None] | None = None
    # For an output's position, that of the input which it repeats before anything that it adds.
    extends: Mapping[int, int] = field(default_factory=dict)
    # Its gradient is by design not the slope of its values.
    own_gradient: bool = False
    # The user wrote it, so it may do anything.
    foreign: bool = False
    # Inputs that are quantised, and may arrive as `Codes`.
    codes: Collection[str] = ()
    # The position, after the operator's own outputs, of the first one's float twin, or a function
    # from the node to that.
    twin_at: int | Callable[[Any], int | None] | None = None
    # The inputs on whose codes it acts as it would on floats.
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

    def on_host(self, node: Any) -> bool:
        return self.host(node) if callable(self.host) else self.host

    def slot(self, index: int) -> str:
        """The parameter that receives an input."""
        return self._positional[min(index, len(self._positional) - 1)]
