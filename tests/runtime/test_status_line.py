import io
import threading

import jax
import pytest

import onnx2jax
from onnx2jax.runtime import status_line
from tests.helpers import language_models
from tests.helpers.onnx_models import parse

RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.is_compiling = lambda: is_terminal, threading.Event()

    def write(self, text):
        if "compiling" in text:
            self.is_compiling.set()
        return super().write(text)


def screen_with(monkeypatch, is_terminal):
    """Standard error, and a rule that on a terminal lasts until the line shows."""
    screen = Screen(is_terminal)
    monkeypatch.setattr(status_line, "PATIENCE", 0)
    monkeypatch.setattr("sys.stderr", screen)

    def slow(x, **_):
        assert not is_terminal or screen.is_compiling.wait(600)
        return x

    return screen, slow


def test_a_terminal_gets_a_line_that_is_cleared_and_one_hint(monkeypatch):
    screen, slow = screen_with(monkeypatch, is_terminal=True)
    model = onnx2jax.convert(parse(RELU), rules={("", "Relu"): slow})
    for x in ([1], [1, 2]):
        screen.is_compiling.clear()
        model(x)
    shown = screen.getvalue()
    assert shown.count("\n") == shown.count("JAX_COMPILATION_CACHE_DIR") == 1
    assert shown.endswith(" \r")
    model([3, 4])
    assert screen.getvalue() == shown


def test_a_decoder_shows_the_line(monkeypatch):
    screen, slow = screen_with(monkeypatch, is_terminal=True)
    model = onnx2jax.convert(language_models.with_concat(), rules={("", "Softmax"): slow})
    onnx2jax.Decoder(model, 8).generate([[1]], 2)
    assert "onnx2jax: compiling" in screen.getvalue()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_an_error_ends_the_line(monkeypatch, transform):
    screen, slow = screen_with(monkeypatch, is_terminal=True)
    model = onnx2jax.convert(parse(RELU), rules={("", "Relu"): lambda x: slow(x).misspelt})
    threads = threading.active_count()
    with pytest.raises(onnx2jax.Onnx2JaxError, match="misspelt"):
        transform(model)(jax.numpy.ones(1))
    assert threading.active_count() == threads and " \r" in screen.getvalue()


def test_a_pipe_stays_clean(monkeypatch):
    screen, slow = screen_with(monkeypatch, is_terminal=False)
    onnx2jax.convert(parse(RELU), rules={("", "Relu"): slow})([1])
    assert screen.getvalue() == ""
