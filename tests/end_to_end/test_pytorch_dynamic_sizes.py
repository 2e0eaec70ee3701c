"""PyTorch exports whose results have a size that depends on data, against onnxruntime."""

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, normal, onnxruntime_session, run_onnxruntime
from tests.helpers.torch_models import export, randomised, torch

pytestmark = pytest.mark.optimised(worthwhile=False)


class GreedyDecoder(torch.nn.Module):
    """Attends to all tokens so far and appends the best next one, until that is `stop`."""

    def __init__(self):
        super().__init__()
        self.embed, self.place = torch.nn.Embedding(12, 16), torch.nn.Embedding(32, 16)
        self.query, self.head = torch.nn.Linear(16, 16), torch.nn.Linear(16, 12)

    def forward(self, prompt, stop):
        tokens = prompt
        for _ in range(10):
            x = self.embed(tokens) + self.place(torch.arange(tokens.size(0)))
            attention = torch.softmax(x @ self.query(x[-1]), 0)
            best = self.head(attention @ x + x[-1]).argmax(0, keepdim=True)
            tokens = torch.cat([tokens, best])
            if bool(best[0] == stop):
                break
        return tokens


def test_greedy_decoding_as_one_loop(tmp_path):
    feeds = {"prompt": np.array([3, 1, 4]), "stop": np.array(-1)}
    module = torch.jit.script(randomised(GreedyDecoder))
    path = export(module, feeds, tmp_path, dynamo=False, free={"prompt": {0: "length"}})
    assert [node.op_type for node in onnx.load(path).graph.node].count("Loop") == 1
    model, session = onnx2jax.convert(path), onnxruntime_session(path)

    (full,) = session.run(None, feeds)
    assert full.shape == (13,)
    assert_close(model(feeds), full)
    for early in ({"stop": np.array(full[6])}, {"prompt": full[:5], "stop": np.array(full[5])}):
        (want,) = session.run(None, feeds | early)
        assert len(want) < len(full)
        assert_close(model(feeds | early), want)


class Suppress(torch.autograd.Function):
    """Stands for NonMaxSuppression while the exporter traces."""

    @staticmethod
    def forward(ctx, boxes, scores):
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g, boxes, scores):
        limits = [g.op("Constant", value_t=torch.tensor([x])) for x in (20, 0.3, 0.6)]
        return g.op("NonMaxSuppression", boxes, scores, *limits)


class Detector(torch.nn.Module):
    """One box and two class scores for each cell of a grid."""

    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3, stride=2, padding=1),
            torch.nn.SiLU(),
            torch.nn.Conv2d(8, 6, 3, stride=2, padding=1),
        )

    def forward(self, image):
        cells = (4 * self.body(image)).flatten(2).transpose(1, 2).sigmoid()
        centres, halves = cells[..., :2], cells[..., 2:4] / 4
        boxes = torch.cat([centres - halves, centres + halves], -1)
        scores = cells[..., 4:].transpose(1, 2)
        _, label, box = Suppress.apply(boxes, scores).unbind(1)
        return boxes[0, box], scores[0, label, box], label


IMAGES = [normal(1, 3, 24, 24), 0.3 * normal(1, 3, 24, 24, seed=1)]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    proto = onnx.load(export(randomised(Detector), {"x": IMAGES[0]}, folder, dynamo=False, free={}))
    return proto, next(node for node in proto.graph.node if node.op_type == "NonMaxSuppression")


def with_outputs(proto, names):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    copy.graph.ClearField("output")
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def test_a_detector_gives_exact_sizes(detector):
    proto, _ = detector
    model, wanted = onnx2jax.convert(proto), [run_onnxruntime(proto, {"x": x}) for x in IMAGES]
    assert len({len(labels) for *_, labels in wanted} - {0}) == 2
    assert_close([model(x) for x in IMAGES], wanted)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"NonMaxSuppression.*max_sizes"):
        jax.jit(model)(IMAGES[0])


def test_a_padded_detector_inside_jit(detector):
    proto, suppression = detector
    model = jax.jit(onnx2jax.convert(proto, max_sizes={suppression.output[0]: 40}))
    for x in IMAGES:
        *padded, size = model(x)
        assert [len(y) for y in padded] == [40] * 3
        assert_close([np.asarray(y)[:size] for y in padded], run_onnxruntime(proto, {"x": x}))


def test_a_detector_cut_before_suppression_inside_jit(detector):
    proto, suppression = detector
    names = suppression.input[:2]
    got = jax.jit(onnx2jax.convert(proto, outputs=names))(IMAGES[0])
    assert_close(got, run_onnxruntime(with_outputs(proto, names), {"x": IMAGES[0]}))
