"""Models that repeat one block, and what became of their blocks in a trace."""

import jax
import numpy as np

from onnx2jax.jax_support.equations import all_eqns, repeat_p
from tests.helpers.onnx_models import normal, parse

LAYER = """n{i} = LayerNormalization(h{i}, g{i})  q{i} = MatMul(n{i}, wq{i})
    k{i} = Transpose<perm = [0, 2, 1]>(n{i})  r{i} = MatMul(q{i}, k{i})  s{i} = Mul(r{i}, c{i})
    p{i} = Softmax(s{i})  a{i} = MatMul(p{i}, n{i})  u{i} = MatMul(a{i}, wu{i})  e{i} = Tanh(u{i})
    h{j} = Add(h{i}, e{i})  """


def transformer(depth=9, width=8, dtype=np.float32, layer=LAYER, changed=(), inputs="", **more):
    """`changed` maps a layer's number to its own text. Each layer has another constant `c`."""
    weights, changed = {}, dict(changed)
    for i in range(depth):
        weights |= {f"w{c}{i}": normal(width, width, seed=ord(c) * i) / width**0.5 for c in "qu"}
        weights |= {f"g{i}": 1 + normal(width, seed=i) / 9, f"c{i}": np.array(1 / (width + i))}
    text = "".join(changed.get(i, layer).format(i=i, j=i + 1) for i in range(depth))
    name = {"float16": "float16", "float32": "float", "float64": "double"}[np.dtype(dtype).name]
    header = f"g ({name}[batch, tokens, {width}] h0 {inputs}) => (h{depth})"
    weights = {key: np.asarray(x, dtype) for key, x in weights.items()}
    return parse(f"{header} {{ {text} }}", **weights, **more)


def repetitions(function, *args):
    """For each block that the function traces once, how often it is repeated."""
    eqns = all_eqns(jax.make_jaxpr(function)(*args).eqns)
    return [eqn.params["trips"].length for eqn in eqns if eqn.primitive is repeat_p]


def named_stack(depth, width=8):
    """Blocks of two products and then a head, with nodes that are named as PyTorch names them."""
    block = """["/blocks.{i}/up/MatMul"] a{i} = MatMul(h{i}, u{i})
        ["/blocks.{i}/Tanh"] b{i} = Tanh(a{i})
        ["/blocks.{i}/down/MatMul"] h{j} = MatMul(b{i}, d{i})  """
    text = "".join(block.format(i=i, j=i + 1) for i in range(depth))
    weights = {f"u{i}": normal(width, width, seed=i) for i in range(depth)}
    weights |= {f"d{i}": normal(width, width, seed=i + depth) for i in range(depth)}
    head = f'["/head/MatMul"] y = MatMul(h{depth}, w)'
    graph = f"g (float[n, {width}] h0) => (y) {{ {text} {head} }}"
    return parse(graph, w=normal(width, 1), **weights)
