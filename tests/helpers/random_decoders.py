"""Small decoders put together from the parts that exports differ in, and their rows alone."""

from typing import NamedTuple

import numpy as np

from tests.helpers.onnx_models import normal, onnxruntime_session, parse

VOCABULARY, WIDTH = 19, 8
LEAST = np.iinfo(np.int32).min
_CAUSAL = """columns = Range(zero, total, one)  news = Range(held, total, one)
    rows = Unsqueeze(news, second)  causal = LessOrEqual(columns, rows)"""
_OWN = f"{_CAUSAL}  masked = Where(causal, scores, low)"
_HEADS = "wide = Unsqueeze(scores, second)  {}  masked = Squeeze(both, second)"


def _additive(seen):
    return np.where(seen, 0, np.finfo(np.float32).min).astype(np.float32)


# The declaration of the input, the nodes from `scores` to `masked`, and its value for `seen`.
MASKS = {
    "own": ("", _OWN, None),
    "none": ("", "masked = Identity(scores)", None),
    "tokens": (
        "int64[b, t]",
        f"""{_CAUSAL}  given = Cast<to = 9>(attention_mask)  keys = Unsqueeze(given, second)
        seen = And(causal, keys)  masked = Where(seen, scores, low)""",
        lambda seen: np.int64(seen[-1:]),
    ),
    "additive tokens": (
        "float[b, t]",
        f"""{_CAUSAL}  keys = Unsqueeze(attention_mask, second)  biased = Add(scores, keys)
        masked = Where(causal, biased, low)""",
        lambda seen: _additive(seen[-1:]),
    ),
    "additive": (
        "float[b, 1, s, t]",
        _HEADS.format("both = Add(wide, attention_mask)"),
        lambda seen: _additive(seen[None, None]),
    ),
    "ones": (
        "float[b, s, t]",
        "gaps = Sub(unit, attention_mask)  bias = Mul(gaps, low)  masked = Add(scores, bias)",
        lambda seen: np.float32(seen[None]),
    ),
    "true shows": (
        "bool[b, 1, s, t]",
        _HEADS.format("both = Where(attention_mask, wide, low)"),
        lambda seen: seen[None, None],
    ),
    "true hides": ("bool[s, t]", "masked = Where(attention_mask, low, scores)", np.logical_not),
}
# The declaration of an input, and the nodes that give `p`.
POSITIONS = {
    "ids": ("int64[b, s] position_ids", "p = Gather(places, position_ids)"),
    "cache": ("int64[s] cache_position", "p = Gather(places, cache_position)"),
    "slice": ("", "ends = Add(old, new)  p = Slice(places, old, ends, first)"),
    "largest": (
        "int64[b, s] position_ids",
        """top = ReduceMax<keepdims = 0>(position_ids)  is_long = Greater(top, six)
        other = Neg(places)  table = Where(is_long, other, places)
        p = Gather(table, position_ids)""",
    ),
    "int64": (
        "int64[b, s] position_ids",
        "crossed = Mul(position_ids, huge)  at = Mod(crossed, seven)  p = Gather(places, at)",
    ),
    "double": (
        "int64[b, s] position_ids",
        """at = Cast<to = 11>(position_ids)  far = Add(at, distance)  near = Sub(far, distance)
        single = Cast<to = 1>(near)  column = Unsqueeze(single, third)  p = Sin(column)""",
    ),
}
_ROUNDED = (
    "codes, scale, point = DynamicQuantizeLinear({})  {} = DequantizeLinear(codes, scale, point)"
)
_JOINED = "present_value = Concat<axis = 1>(past_value, v)"
# The nodes that give `present_value`, and `u` from `h`.
MIXINGS = {
    "none": f"{_JOINED}  u = Identity(h)",
    "quantised": f"{_JOINED}  {_ROUNDED.format('h', 'u')}",
    "mean": f"{_JOINED}  mean = ReduceMean(h, second)  u = Sub(h, mean)  ",
    "fourier": f"""{_JOINED}  real = Unsqueeze(h, fourth)  waves = DFT(real, "", one)
        u = ReduceSum<keepdims = 0>(waves, fourth)""",
    "fading cache": """faded = Mul(past_value, half)  present_value = Concat<axis = 1>(faded, v)
        u = Identity(h)""",
}
# The nodes that give `kept`, the tokens that get logits.
LOGITS = {
    "all": "kept = Identity(u)",
    "last": "kept = Slice(u, back, end, second)",
    "last two": "two = Add(back, back)  kept = Slice(u, two, end, second)",
    "no axis": "at_end = Squeeze(back)  kept = Gather<axis = 1>(u, at_end)",
}
STEPS = ["any", "any", "any", "declared", "reshaped", "plus one"]


class Design(NamedTuple):
    mask: str = "own"
    positions: str = "ids"
    mixing: str = "none"
    logits: str = "all"
    steps: str = "any"
    table: int = 40

    @classmethod
    def drawn(cls, seed):
        """Consecutive seeds go through all the choices for each part, each in a random order."""

        def choice(part, choices):
            turn, index = divmod(seed, len(choices))
            return list(choices)[
                np.random.default_rng([part, turn]).permutation(len(choices))[index]
            ]

        parts = [MASKS, POSITIONS, MIXINGS, LOGITS, STEPS, [9, 13, 40, 40]]
        return cls(*(choice(*pair) for pair in enumerate(parts)))

    @property
    def is_stepwise(self):
        is_blind = self.steps == "plus one" and self.mask == "none"
        return is_blind or self.steps in ("declared", "reshaped")

    def built(self, edit=str):
        (mask, masking, _), (positions, placing) = MASKS[self.mask], POSITIONS[self.positions]
        inputs = [f"int64[b, {1 if self.steps == 'declared' else 's'}] input_ids", positions]
        inputs += [mask and f"{mask} attention_mask"]
        inputs += [f"float[b, past, {WIDTH}] past_{x}" for x in ("key", "value")]
        shaped = "Reshape(placed, single_token)" if self.steps == "reshaped" else "Identity(placed)"
        text = f"""g ({", ".join(filter(None, inputs))})
            => (logits, float[b, t, {WIDTH}] present_key, float[b, t, {WIDTH}] present_value)
            <int64 zero = {{0}}, int64 one = {{1}}, int64 six = {{6}}, int64 seven = {{7}},
            int64 huge = {{{3**35}}}, double distance = {{1e10}}, float low = {{-1e9}},
            float unit = {{1}}, float half = {{0.5}},
            int64[1] first = {{0}}, int64[1] second = {{1}},
            int64[1] third = {{2}}, int64[1] fourth = {{3}}, int64[1] back = {{-1}},
            int64[1] end = {{{2**63 - 1}}}, int64[3] single_token = {{0, 1, {WIDTH}}}> {{
            old = Shape<start = 1, end = 2>(past_key)  new = Shape<start = 1>(input_ids)
            held = Squeeze(old)  count = Squeeze(new)  total = Add(held, count)
            [words] w = Gather(words, input_ids)  {placing}  placed = Add(w, p)
            x = {shaped}
            k = MatMul(x, wk)  v = MatMul(x, wv)  present_key = Concat<axis = 1>(past_key, k)
            turned = Transpose<perm = [0, 2, 1]>(present_key)  scores = MatMul(x, turned)  {masking}
            a = Softmax(masked)  o = MatMul(a, present_value)  h = Add(x, o)
            {MIXINGS[self.mixing]}  {LOGITS[self.logits]}  logits = MatMul(kept, head) }}"""
        proto = parse(
            edit(text),
            words=normal(VOCABULARY, WIDTH) * np.float32([[9]] + [[1]] * (VOCABULARY - 1)),
            places=normal(self.table, WIDTH),
            wk=normal(WIDTH, WIDTH) / 8,
            wv=normal(WIDTH, WIDTH, seed=1) / 2,
            head=normal(WIDTH, VOCABULARY) / 2,
        )
        if self.steps == "plus one":
            proto.graph.output[1].type.tensor_type.shape.dim[1].dim_param = "past + 1"
        return proto


class Refused(Exception):
    """onnxruntime has no logits for these tokens."""


class Alone:
    """One row in onnxruntime, with no padding."""

    def __init__(self, design, proto=None):
        self.design, self.session = design, onnxruntime_session(proto or design.built())
        self.past = [np.zeros((1, 0, WIDTH), np.float32)] * 2

    def feed(self, ids, **others):
        """The logits that the model gives, as [tokens, vocabulary]."""
        if self.design.is_stepwise and len(ids) > 1:
            return np.concatenate([self.feed([token]) for token in ids])
        at = self.past[0].shape[1] + np.arange(len(ids))
        feeds = {"input_ids": np.int64([ids]), "position_ids": at[None], "cache_position": at}
        feeds |= {"past_key": self.past[0], "past_value": self.past[1], **others}
        if mask := MASKS[self.design.mask][2]:
            feeds["attention_mask"] = mask(np.arange(at[-1] + 1) <= at[:, None])
        try:
            feeds = {x.name: feeds[x.name] for x in self.session.get_inputs()}
            logits, *self.past = self.session.run(None, feeds)
        except Exception as error:
            if "onnxruntime" not in type(error).__module__:
                raise
            raise Refused(str(error)) from None
        # A slice of a table that is too short may broadcast.
        if self.design.positions == "slice" and at[-1] >= self.design.table:
            raise Refused("the table of positions is too short")
        return logits.reshape(-1, VOCABULARY)

    def generate(self, ids, count, stop=None):
        tokens = [int(self.feed(ids)[-1].argmax())]
        while len(tokens) < count:
            tokens.append(stop if tokens[-1] == stop else int(self.feed(tokens[-1:])[-1].argmax()))
        return tokens
