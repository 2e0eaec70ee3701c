"""What `Decoder` finds out about an export, and its faults, against onnxruntime on each row."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax.experimental import checkify

import onnx2jax
from onnx2jax import Decoder, Onnx2JaxError
from tests.helpers import language_models
from tests.helpers.onnx_models import assert_close, normal, parse
from tests.helpers.random_decoders import LEAST, VOCABULARY, WIDTH, Alone, Design

PROMPT = [3, 1, 4, 1, 5]


def decoder(proto, max_length=24):
    return Decoder(onnx2jax.convert(proto), max_length)


def edited(design, old, new, inputs=""):
    """The model with a part of its text replaced, and with more inputs."""
    return design.built(lambda text: text.replace(old, new).replace("g (", f"g ({inputs}", 1))


@pytest.mark.parametrize(
    "design",
    [
        Design(mask="none"),
        Design(mask="none", steps="plus one"),
        Design(mixing="quantised", steps="plus one"),
    ],
    ids=["all at once", "one at a time", "causal"],
)
@pytest.mark.sampled(2)
def test_only_an_export_for_one_token_gets_its_prompt_in_steps(design):
    lm = decoder(design.built())
    assert_close(lm(lm.cache(), [PROMPT])[0][0], Alone(design).feed(PROMPT), 1e-4)


@pytest.mark.long
def test_a_merged_decoder_takes_its_first_branch_for_each_empty_row():
    proto, encoded = language_models.merged(), normal(2, 7, 16)
    (branch,) = (a.g for a in proto.graph.node[-1].attribute if a.name == "else_branch")
    branch.node[-1].output[0] = "plain"
    branch.node.append(onnx.helper.make_node("Neg", ["plain"], ["result"]))
    lm, given = decoder(proto), {"encoder_hidden_states": encoded}
    _, cache = lm(lm.cache(2, **given), [[3, 1]] * 2, attention_mask=[[1, 1], [0, 0]], **given)
    logits, _ = lm(cache, [[4, 1]] * 2, attention_mask=[[0, 0], [1, 1]], **given)
    given = {"encoder_hidden_states": encoded[1:]}
    want = language_models.generate_in_onnxruntime(proto, [4, 1], 1, **given)[1]
    assert_close(logits[1], want, 1e-4)


@pytest.mark.parametrize("positions", ["ids", "slice"])
def test_a_table_of_positions_serves_to_its_end_and_no_further(positions):
    design = Design(positions=positions, table=9)
    lm = decoder(design.built())
    assert lm.generate([PROMPT], 5).tolist() == [Alone(design).generate(PROMPT, 5)]
    cause = {"ids": r"node 'p' \(Gather", "slice": "the 9 positions"}[positions]
    with pytest.raises(Onnx2JaxError, match=cause):
        lm.generate([PROMPT], 6)


@pytest.mark.long
def test_a_row_that_has_stopped_does_not_leave_the_table():
    design = Design(table=6)
    stop = Alone(design).generate(PROMPT, 1)[0]
    short = next([n] for n in range(VOCABULARY) if stop not in Alone(design).generate([n], 5))
    ids, mask = [PROMPT, short * 5], [[1] * 5, [0, 0, 0, 0, 1]]
    got = decoder(design.built()).generate(ids, 5, stop=stop, attention_mask=mask)
    assert got.tolist() == [[stop] * 5, Alone(design).generate(short, 5)]


def test_a_fault_spoils_its_row_from_then_on():
    lm, ids = decoder(Design().built()), jnp.array([[3, VOCABULARY], [3, 1]])
    for call in (lambda: lm(lm.cache(2), ids), lambda: lm.generate(ids, 3)):
        with pytest.raises(Onnx2JaxError, match="node 'words'"):
            call()

    def twice(lm, ids):
        first, cache = lm(lm.cache(2), ids)
        return first, lm(cache, jnp.ones_like(ids))[0], lm.generate(ids, 3)

    error, (first, second, tokens) = jax.jit(checkify.checkify(twice))(lm, ids)
    assert "node 'words'" in error.get()
    assert np.isnan([first[0], second[0]]).all()
    alone = Alone(Design())
    assert_close([first[1], second[1]], [alone.feed([3, 1]), alone.feed([1, 1])], 1e-4)
    assert tokens.tolist() == [[LEAST] * 3, Alone(Design()).generate([3, 1], 3)]


@pytest.mark.long
def test_nan_logits_are_a_fault():
    model = onnx2jax.convert(Design().built())
    places = model.params["places"].at[6].set(np.nan)
    lm = Decoder(model.with_params(model.params | {"places": places}), 24)
    assert lm.generate([PROMPT], 2).tolist() == [Alone(Design()).generate(PROMPT, 2)]
    for call in (lambda: lm.generate([PROMPT], 3), lambda: lm(lm.cache(), [PROMPT * 2])):
        with pytest.raises(Onnx2JaxError, match="logits are NaN"):
            call()


def test_masks_that_do_not_describe_the_ids():
    lm = decoder(Design().built())
    _, cache = lm(lm.cache(), [[3, 1]])
    for call, message in [
        (lambda: lm.generate([[3]], 2, attention_mask=[[1, 1]]), "but ids are"),
        (lambda: lm.generate([[3, 1]], 2, attention_mask=[[0, 0]]), "needs a token"),
        (lambda: lm.generate([[3, 1]], 2, attention_mask=[[-1e9, 0]]), "must be 1 for a token"),
        (lambda: lm.generate([[2**32 + 1]], 2, attention_mask=[[1]]), "beyond 32 bits"),
        (lambda: lm(cache, [[4, 1]], attention_mask=[[1]]), "but ids are"),
        (lambda: lm(cache, [[4, 1]], attention_mask=[[1] * 5]), "count the tokens in the cache"),
        (lambda: decoder(Design().built(), 12)(cache, [[4]]), "this model and max_length"),
    ]:
        with pytest.raises(Onnx2JaxError, match=message):
            call()
    step = jax.jit(lambda mask: lm(cache, [[4, 1]], attention_mask=mask)[0][0])
    assert_close(step(np.int32([[1, 1, 1, 1]])), Alone(Design()).feed(PROMPT[:4])[2:], 1e-4)
    assert np.isnan(step(np.int32([[0, 1, 1, 1]]))).all()


def test_a_mask_that_hides_nothing_from_the_softmax_is_refused():
    proto = edited(Design(mask="additive"), "Add(wide,", "Max(wide,")
    with pytest.raises(Onnx2JaxError, match="which entries of attention_mask"):
        decoder(proto).generate([PROMPT], 2)


@pytest.mark.long
def test_a_cache_that_drops_tokens_is_refused_once_it_does():
    old = "present_key = Concat<axis = 1>(past_key, k)"
    new = """keys = Concat<axis = 1>(past_key, k)  window = Constant<value = int64[1] {-6}>()
        present_key = Slice(keys, window, end, second)"""
    proto = Design().built(
        lambda text: text.replace(old, new).replace("(present_key)", "(keys)"),
    )
    lm = decoder(proto)
    assert lm.generate([PROMPT], 2).tolist() == [Alone(Design()).generate(PROMPT, 2)]
    with pytest.raises(Onnx2JaxError, match="the 6 positions"):
        lm.generate([PROMPT], 3)
    with pytest.raises(Onnx2JaxError, match="holds 6 tokens"):
        lm(lm(lm.cache(), [PROMPT])[1], [[9, 2]])


@pytest.mark.long
def test_an_input_for_each_token_loses_its_padding_too():
    design, shift = Design(mixing="mean"), normal(1, 5, WIDTH)
    proto = edited(design, "Add(w, p)", "Sum(w, p, shift)", f"float[b, s, {WIDTH}] shift, ")
    lm, mask = decoder(proto), np.array([[0, 1, 1, 0, 1]], bool)
    logits, _ = lm(lm.cache(), [PROMPT], attention_mask=mask, shift=shift)
    want = Alone(design, proto).feed([1, 4, 5], shift=shift[mask][None])
    assert_close(logits[mask], want, 1e-4)
    with pytest.raises(Onnx2JaxError, match="feed them in steps"):
        lm.generate([PROMPT], 2, shift=shift)


@pytest.mark.long
def test_a_batch_axis_under_another_name():
    inputs, shift = f"float[n, 1, {WIDTH}] shift, ", normal(2, 1, WIDTH)
    proto = edited(Design(), "Add(w, p)", "Sum(w, p, shift)", inputs)
    lm = decoder(proto)
    want = [Alone(Design(), proto).feed(PROMPT, shift=x[None]) for x in shift]
    assert_close(lm(lm.cache(2), [PROMPT] * 2, shift=shift)[0], np.stack(want), 1e-4)
    pooled = "Sum(w, p, pooled)  pooled = ReduceMean(shift, first)"
    with pytest.raises(Onnx2JaxError, match="cannot tell whether the first axis"):
        decoder(edited(Design(), "Add(w, p)", pooled, inputs))(lm.cache(2), [[3]] * 2, shift=shift)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_generate_keeps_64_bits(wrap):
    """The cache sums the ids above 2**30, and the logits differ only beyond 24 bits."""
    proto = parse(
        """g (int64[b, s] input_ids, double[b, 1] past_sum, double[b, 1] offset)
        => (double[b, 4] logits, double[b, 1] present_sum) <int64 top = {1099511627776}> {
        is_id = Less(input_ids, top)  ids = Where(is_id, input_ids, top)  x = Cast<to = 11>(ids)
        new = ReduceSum(x, one)  floor = Max(past_sum, offset)  present_sum = Add(floor, new)
        rest = Mod<fmod = 1>(present_sum, four)  gaps = Sub(rest, targets)  misses = Abs(gaps)
        logits = Sub(offset, misses) }""",
        one=np.int64([1]),
        four=np.float64(4),
        targets=np.float64([3, 0, 1, 2]),
    )
    total, want = 2**30 + 1 + sum(PROMPT), []
    for _ in range(4):
        want.append((total + 1) % 4)
        total += want[-1]
    offset = np.float64([[2**30 + 1]])
    generate = wrap(lambda lm, ids: lm.generate(ids, 4, offset=offset))
    assert generate(decoder(proto), np.int32([PROMPT])).tolist() == [want]
