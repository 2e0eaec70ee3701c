"""Tiny language models with each kind of cache, and generation from them in onnxruntime."""

import copy
import re

import numpy as np
from onnx import helper
from onnx.numpy_helper import from_array

from tests.helpers.onnx_models import normal, onnxruntime_session, parse

VOCABULARY = 23
WINDOW = 3
CONSTANTS = """<int64[4] heads = {0, 0, 2, 8}, int64[3] flat = {0, 0, 16}, int64[1] one = {1},
    int64[1] two = {2}, int64[2] middle = {1, 2}, int64 first = {0}, int64 step = {1},
    float lowest = {-1e9}, float zero = {0}>"""
_LENGTHS = """counts = ReduceSum(attention_mask, one)  before = Sub(counts, one)
    last = Cast<to = 6>(before)  shape = Shape(attention_mask)  length = Gather(shape, step)
    total = Cast<to = 6>(length)"""


def _weights(**shapes):
    shapes |= {"words": (VOCABULARY, 16), "places": (400, 16), "head": (16, VOCABULARY)}
    shapes |= {name: (16, 16) for name in ("wq", "wk", "wv")}
    return {name: normal(*shape, seed=i) / 2 for i, (name, shape) in enumerate(shapes.items())}


def _heads(name, x, w):
    return f"""{name}_flat = MatMul({x}, {w})  {name}_split = Reshape({name}_flat, heads)
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}_split)"""


def _attend(name, q, k, v, allowed=None):
    mask = f"Where({allowed}, {name}_raw, lowest)" if allowed else f"Identity({name}_raw)"
    return f"""{name}_k = Transpose<perm = [0, 1, 3, 2]>({k})  {name}_raw = MatMul({q}, {name}_k)
        {name}_s = {mask}  {name}_p = Softmax({name}_s)  {name}_v = MatMul({name}_p, {v})
        {name}_t = Transpose<perm = [0, 2, 1, 3]>({name}_v)  {name} = Reshape({name}_t, flat)"""


def _quoted(text):
    return re.sub(r"\b((?:past_key_values|past|present)\.[\w.]+)", r'"\1"', text)


def with_concat(sharpness=1):
    """As optimum exports it."""
    text = f"""g (int64[batch, new] input_ids, int64[batch, total] attention_mask,
        int64[batch, new] position_ids, float[batch, 2, past, 8] past_key_values.0.key,
        float[batch, 2, past, 8] past_key_values.0.value)
        => (logits, present.0.key, present.0.value) {CONSTANTS} {{
        w = Gather(words, input_ids)  p = Gather(places, position_ids)  x = Add(w, p)
        {_heads("q", "x", "wq")}  {_heads("k", "x", "wk")}  {_heads("v", "x", "wv")}
        present.0.key = Concat<axis = 2>(past_key_values.0.key, k)
        present.0.value = Concat<axis = 2>(past_key_values.0.value, v)
        counts = CumSum(attention_mask, step)  keys = Unsqueeze(counts, middle)
        rows = Unsqueeze(position_ids, one)  queries = Transpose<perm = [0, 1, 3, 2]>(wide)
        wide = Unsqueeze(rows, one)  ends = Add(queries, step)  causal = LessOrEqual(keys, ends)
        {_attend("mixed", "q", "present.0.key", "present.0.value", "causal")}
        h = Add(x, mixed)  logits = MatMul(h, head) }}"""
    weights = _weights()
    return parse(_quoted(text), **weights | {"head": sharpness * weights["head"]})


def with_group_query_attention():
    """As onnxruntime-genai exports it, with the size of a head left free."""
    text = f"""g (int64[batch, new] input_ids, int64[batch, total] attention_mask,
        float[batch, 1, past, depth] past_key_values.0.key,
        float[batch, 1, past, depth] past_key_values.0.value)
        => (logits, present.0.key, present.0.value) {CONSTANTS} {{
        x = Gather(words, input_ids)  q = MatMul(x, wide)  k = MatMul(x, wk)  v = MatMul(x, wv)
        {_LENGTHS}
        mixed, present.0.key, present.0.value = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (q, k, v, past_key_values.0.key, past_key_values.0.value, last, total, cos, sin)
        out = MatMul(mixed, narrow)  h = Add(x, out)  logits = MatMul(h, head) }}"""
    angles = np.arange(400)[:, None] * 100 ** -(np.arange(8) / 8)
    tables = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
    return parse(_quoted(text), **tables, **_weights(wide=(16, 32), narrow=(32, 16)))


def with_last_logits():
    """`with_group_query_attention`, with the logits of the last token alone."""
    proto = with_group_query_attention()
    proto.graph.node[-1].output[0] = "all"
    last = parse("g () => (float[batch, 1, 23] logits) { logits = Gather<axis = 1>(all, end) }")
    proto.graph.node.extend(last.graph.node)
    proto.graph.initializer.append(from_array(np.array([-1]), "end"))
    proto.graph.output[0].CopyFrom(last.graph.output[0])
    return proto


def _with_states(caches, layers, **weights):
    """`layers` go from `x` to `h`, and `caches` has the sizes of each tensor that they keep."""
    inputs = ", ".join(f"float[batch, {sizes}] past.{name}" for name, sizes in caches.items())
    text = f"""g (int64[batch, new] input_ids, int64[batch, total] attention_mask, {inputs})
        => (logits, {", ".join(f"present.{name}" for name in caches)}) {CONSTANTS} {{
        x = Gather(words, input_ids)  {_LENGTHS}  {layers}  logits = MatMul(h, head) }}"""
    return parse(_quoted(text), **_weights(**weights))


def _grouped(name, x, attributes=""):
    return f"""{name}_q = MatMul({x}, wq)  {name}_k = MatMul({x}, wk)  {name}_v = MatMul({x}, wv)
        {name}, present.{name}.key, present.{name}.value = com.microsoft.GroupQueryAttention
            <num_heads = 1, kv_num_heads = 1 {attributes}>
            ({name}_q, {name}_k, {name}_v, past.{name}.key, past.{name}.value, last, total)"""


_RECURRENT = """columns = Transpose<perm = [0, 2, 1]>(x)
    mixed, present.conv = com.microsoft.CausalConvWithState<activation = "silu">
        (columns, taps, "", past.conv)
    rows = Transpose<perm = [0, 2, 1]>(mixed)  keys = LpNormalization(rows)
    raw = MatMul(x, gates)  rate = Sigmoid(raw)  decay = Log(rate)
    recalled, present.recurrent = com.microsoft.LinearAttention<q_num_heads = 2, kv_num_heads = 2>
        (x, keys, rows, past.recurrent, decay, rate)"""
_RECURRENT_WEIGHTS = {"taps": (16, 1, 3), "gates": (16, 2)}
_RECURRENT_STATES = {"conv": "16, 2", "recurrent": "2, 8, 8"}


def recurrent():
    """It has no tensor that grows."""
    layers = f"{_RECURRENT}  h = Sum(x, rows, recalled)"
    return _with_states(_RECURRENT_STATES, layers, **_RECURRENT_WEIGHTS)


def hybrid():
    """A recurrent layer, attention in a sliding window, full attention, and experts."""
    caches = {
        f"{a}.{b}": f"1, {a}_length, depth" for a in ("near", "far") for b in ("key", "value")
    }
    layers = f"""{_RECURRENT}  a = Add(x, recalled)
        {_grouped("near", "a", f", local_window_size = {WINDOW}, sliding_window_cache = 1")}
        b = Add(a, near)  {_grouped("far", "b")}  c = Add(b, far)
        scores = MatMul(c, router)  routes = Flatten<axis = 2>(scores)
        h = com.microsoft.MoE<k = 2>(c, routes, up, "", down)"""
    experts = {"router": (16, 4), "up": (4, 8, 16), "down": (4, 16, 8)}
    return _with_states(_RECURRENT_STATES | caches, layers, **_RECURRENT_WEIGHTS, **experts)


def merged():
    """An encoder-decoder's two branches. The one with a cache has no causal mask."""
    names = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    past = [f"past_key_values.{name}" for name in names]

    def branch(cache, cross, allowed):
        return f"""() => (result, keys, values, ck, cv) {{ {cache} {cross}
            {_attend("mixed", "q", "keys", "values", allowed)}  {_attend("seen", "q", "ck", "cv")}
            h = Sum(x, mixed, seen)  result = MatMul(h, head) }}"""

    later = branch(
        f"keys = Concat<axis = 2>({past[0]}, k)  values = Concat<axis = 2>({past[1]}, v)",
        f"ck = Identity({past[2]})  cv = Identity({past[3]})",
        None,
    )
    start = branch(
        "keys = Identity(k)  values = Identity(v)",
        _heads("ck", "encoder_hidden_states", "wk")
        + "  "
        + _heads("cv", "encoder_hidden_states", "wv"),
        "causal",
    )
    presents = ", ".join(f"present.{name}" for name in names)
    caches = [f"float[batch, 2, {n.split('.')[2]}_length, 8] {n}" for n in past]
    text = f"""g (int64[batch, new] input_ids, float[batch, frames, 16] encoder_hidden_states,
        {", ".join(caches)}, bool[1] use_cache_branch) => (logits, {presents}) {CONSTANTS} {{
        old = Shape<start = 2, end = 3>({past[0]})  fresh = Shape<start = 1>(input_ids)
        end = Add(old, fresh)  axis = Sub(one, one)  p = Slice(places, old, end, axis)
        w = Gather(words, input_ids)  x = Add(w, p)  n = Squeeze(fresh)
        columns = Range(first, n, step)  rows = Unsqueeze(columns, one)
        causal = LessOrEqual(columns, rows)
        {_heads("q", "x", "wq")}  {_heads("k", "x", "wk")}  {_heads("v", "x", "wv")}
        logits, {presents} = If(use_cache_branch)
            <then_branch = later {later}, else_branch = start {start}> }}"""
    return parse(_quoted(text), **_weights())


def separate():
    """The two branches of `merged` as a first and a later decoder, each with its weights."""
    whole, models = merged(), []
    *common, choice = whole.graph.node
    for side in ("else_branch", "then_branch"):
        (branch,) = (a.g for a in choice.attribute if a.name == side)
        model, is_first = copy.deepcopy(whole), side == "else_branch"
        graph, names = model.graph, zip(branch.output, choice.output, strict=True)
        outputs = [helper.make_node("Identity", [x.name], [name]) for x, name in names]
        graph.ClearField("node")
        graph.node.extend([*common, *branch.node, *outputs])
        if is_first:
            graph.node[0].CopyFrom(helper.make_node("Sub", ["one", "one"], ["old"]))
        else:
            del graph.output[3:], graph.node[-2:]
            # An exporter numbers the weights of each trace afresh.
            swapped = {"wq": "wk", "wk": "wq", "head": "other_head"}
            for tensor in graph.initializer:
                tensor.name = swapped.get(tensor.name, tensor.name)
            for node in graph.node:
                node.input[:] = [swapped.get(name, name) for name in node.input]
        kept = "input_ids", "encoder_hidden_states" if is_first else "past"
        inputs = [x for x in whole.graph.input if x.name.startswith(kept)]
        graph.ClearField("input")
        graph.input.extend(inputs)
        models.append(model)
    return models


def one_layer(
    inputs, embed, cache="", sees="", head="logits = MatMul(h, head)", past="past", **more
):
    """Causal attention. `embed` gives `x`, `cache` the presents, and `sees` the boolean `seen`."""
    cache = (
        cache
        or """present.key = Concat<axis = 2>(past.key, k)
        present.value = Concat<axis = 2>(past.value, v)"""
    )
    sees = (
        sees
        or """shape_of_keys = Shape(present.key)  size = Gather(shape_of_keys, axis)
        columns = Range(first, size, step)  rows = Unsqueeze(position_ids, odd)
        seen = LessOrEqual(columns, rows)"""
    )
    pasts = f"float[batch, 2, {past}, 8] past.key, float[batch, 2, {past}, 8] past.value"
    text = f"""g ({inputs}, {pasts})
        => (logits, present.key, present.value) {CONSTANTS} {{ {embed}
        {_heads("q", "x", "wq")}  {_heads("k", "x", "wk")}  {_heads("v", "x", "wv")}
        {cache}  {sees}  {_attend("mixed", "q", "present.key", "present.value", "seen")}
        h = Add(x, mixed)  {head} }}"""
    return parse(_quoted(text), **_weights(), axis=np.int64(2), odd=np.int64([1, 3]), **more)


IDS = "int64[batch, new] input_ids, int64[batch, new] position_ids"
PLACED = "p = Gather(places, position_ids)  x = Add(w, p)"
EMBEDDED = f"w = Gather(words, input_ids)  {PLACED}"


def whole_logits(model, ids, places=0, **others):
    """The logits of one row from onnxruntime, in one call with an empty cache of so many places."""
    session, ids = onnxruntime_session(model), np.int64([ids])
    positions, empty = np.arange(ids.size), np.zeros((1, 2, places, 8), np.float32)
    feeds = {"input_ids": ids, "position_ids": positions[None], "cache_position": positions}
    feeds |= {"attention_mask": np.ones_like(ids), "past.key": empty, "past.value": empty} | others
    return session.run(["logits"], {x.name: feeds[x.name] for x in session.get_inputs()})[0][0]


def greedy(model, prompt, count):
    """The likeliest tokens, each from a call on the whole text so far."""
    text = list(prompt)
    for _ in range(count):
        text.append(whole_logits(model, text)[-1].argmax().item())
    return text[len(prompt) :]


def generate_in_onnxruntime(model, prompt, count, head_size=16, **others):
    """The greedy tokens after one prompt, and the logits of every position."""
    session, ids = onnxruntime_session(model), np.int64([prompt])
    inputs, names = session.get_inputs(), [output.name for output in session.get_outputs()]

    def empty(shape):
        free = [1, None, WINDOW if "near" in str(shape[2]) else 0, head_size]
        return np.zeros([n if type(n) is int else free[a] for a, n in enumerate(shape)], "f")

    past = {x.name: empty(x.shape) for x in inputs if x.name.startswith("past")}
    tokens, logits, length = [], [], 0
    for _ in range(count):
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((1, length + ids.size), np.int64),
            "position_ids": length + np.arange(ids.size)[None],
            "use_cache_branch": np.array([length > 0]),
            **past,
            **others,
        }
        results = dict(
            zip(names, session.run(None, {x.name: feeds[x.name] for x in inputs}), strict=True)
        )
        for name in past:
            if not (length and "encoder" in name):
                past[name] = results[re.sub("^past(_key_values)?", "present", name)]
        length, ids = length + ids.size, results["logits"][:, -1:].argmax(-1)
        tokens.append(ids.item())
        logits.append(results["logits"][0])
    return tokens, np.concatenate(logits)


def deep(kind, depth=8):
    """Equal layers, whose caches grow by "concat" or belong to a "grouped" node."""

    def layer(i):
        x, keys, values = f"x{i or ''}", f"present.l{i}.key", f"present.l{i}.value"
        attention = _grouped(f"l{i}", f"n{i}")
        if kind != "grouped":
            attention = f"""{_heads(f"q{i}", f"n{i}", "wq")}  {_heads(f"k{i}", f"n{i}", "wk")}
                {_heads(f"v{i}", f"n{i}", "wv")}
                {keys} = Concat<axis = 2>(past.l{i}.key, k{i})
                {values} = Concat<axis = 2>(past.l{i}.value, v{i})
                {_attend(f"l{i}", f"q{i}", keys, values, "causal")}"""
        return f"""n{i} = LpNormalization({x})  {attention}  o{i} = MatMul(l{i}, wo{i})
            x{i + 1} = Add({x}, o{i})  """

    causal = """ranks = CumSum(attention_mask, step)  keys = Unsqueeze(ranks, middle)
        fresh = Shape<start = 1>(input_ids)  back = Neg(fresh)
        ends = Slice(ranks, back, all, one)  queries = Unsqueeze(ends, odd)
        causal = LessOrEqual(keys, queries)  """
    layers = causal + "".join(map(layer, range(depth))) + f"h = Identity(x{depth})"
    sizes = "1, past, 16" if kind == "grouped" else "2, past, 8"
    caches = {f"l{i}.{part}": sizes for i in range(depth) for part in ("key", "value")}
    model = _with_states(caches, layers, **{f"wo{i}": (16, 16) for i in range(depth)})
    constants = {"all": [2**62], "odd": [1, 3]}
    model.graph.initializer.extend(from_array(np.int64(x), n) for n, x in constants.items())
    return model
