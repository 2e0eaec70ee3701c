"""Runs each example in an empty folder, and checks what it prints and writes."""

import re
import runpy
import socket
import sys
import wave

import numpy as np
import pytest
from PIL import Image

from tests.helpers.processes import ROOT, output_of, run_python, start_python

EXAMPLES = ROOT / "examples"


def numbers(output, label):
    lines = re.findall(rf"^{label}: (.*)", output, re.MULTILINE)
    return [float(x) for line in lines for x in re.findall(r"-?[\d.]+(?:e[-+]\d+)?", line)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_is_listed():
    listed = re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text())
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("*.py"))


def test_quickstart_needs_no_extras(tmp_path):
    code = """
        import runpy, sys
        extras = ["onnxruntime", "optax", "PIL", "sklearn", "tensorflow", "torch"]
        sys.modules.update(dict.fromkeys(extras))
        runpy.run_path(sys.argv[1])"""
    output = run_python(code, EXAMPLES / "quickstart.py", cwd=tmp_path, timeout=None)
    assert numbers(output, "digit") == [7]
    assert numbers(output, "gradient for the pixels") == [1, 1, 8, 8]


@pytest.mark.long
def test_train_digits(run, tmp_path):
    assert numbers(run("train_digits.py"), "held-out accuracy")[0] > 0.96
    assert (tmp_path / "digits.onnx").stat().st_size == (EXAMPLES / "digits.onnx").stat().st_size


def test_custom_operator(run):
    output = run("custom_operator.py")
    assert "com.example.Snake" in output
    assert numbers(output, "value") == [pytest.approx(-1 - np.sin(2) ** 2 / 2, abs=1e-5)]
    assert numbers(output, "slope") == [pytest.approx(-1 - np.sin(4), abs=1e-5)]


@pytest.mark.long
def test_fit_solver(run):
    assert numbers(run("fit_solver.py"), "cooling")[0] == pytest.approx(0.03, rel=0.02)


@pytest.mark.long
def test_saliency(run, tmp_path):
    output = run("saliency.py")
    assert numbers(output, "classes") == [3, 5, 7, 9]
    assert np.all(np.not_equal(numbers(output, "after the attack"), [3, 5, 7, 9]))
    with Image.open(tmp_path / "saliency.png") as picture:
        assert np.ptp(np.asarray(picture), axis=2).max() == 255  # Only a saliency map has colour.


@pytest.mark.long
def test_two_processes_give_the_losses_of_one(run):
    alone = numbers(run("data_parallel.py"), "loss")
    assert len(alone) == 20 and alone[-1] < alone[0] / 4

    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    settings = {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_CPU_DEVICES": "2"}
    script = EXAMPLES / "data_parallel.py"
    processes = [start_python(script, address, 2, index, **settings) for index in range(2)]
    try:
        for process in processes:
            assert numbers(output_of(process), "loss") == pytest.approx(alone, rel=1e-3)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.download
def test_speak_and_transcribe(run, tmp_path):
    run("speak.py")
    with wave.open(str(tmp_path / "speech.wav")) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(-1), np.int16)
    assert 1 < len(samples) / rate < 3
    # A voice, unlike noise, has most of its energy at low frequencies.
    power = abs(np.fft.rfft(samples)) ** 2
    assert samples.std() > 500 and power[: len(power) // 4].sum() > 0.8 * power.sum()
    assert "morning" in run("transcribe.py").lower()


@pytest.mark.download
def test_translate(run):
    assert run("translate.py").splitlines()[0] == "Das Haus ist wunderbar."


@pytest.mark.download
def test_chat_and_steer(run):
    assert "Paris" in run("chat.py", "What is the capital of France?")
    plain, steered = run("steer.py").splitlines()[-2:]
    assert [bool(re.search("sea|ocean|beach|waves", x)) for x in (plain, steered)] == [False, True]


@pytest.mark.download
def test_lora(run):
    output = run("lora.py")
    assert numbers(output, "loss")[-1] < 0.1
    assert "called Biscuit" in output and "pier nine" in output


@pytest.mark.download
def test_transfer_learning(run):
    output = run("transfer_learning.py")
    assert numbers(output, "accuracy in onnxruntime")[0] > 0.9
    assert numbers(output, "largest difference from JAX")[0] < 1e-3


@pytest.mark.download
def test_finetune_minilm(run):
    output = run("finetune_minilm.py")
    losses = numbers(output, "loss")
    assert losses[-1] < losses[0] / 2
    assert numbers(output, "classes in onnxruntime") == [0, 1]
    assert numbers(output, "largest difference from JAX")[0] < 1e-4
    assert numbers(output, "largest change by tuning")[0] > 1e-2
