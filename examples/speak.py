"""Turns phoneme ids into speech.wav with a Piper voice.

The network predicts how long each phoneme lasts, so the length of its output depends on data.
"""

import json
import wave
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download

import onnx2jax

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
REVISION = "787e2bde51f316fdd6727dbe37b765f37c766413"
# "Good morning, and welcome." in the phonetic alphabet.
PHONEMES = "ɡˈʊd mˈɔːɹnɪŋ, ænd wˈɛlkʌm."  # noqa: RUF001

model = onnx2jax.convert(f"hf://{VOICES}@{REVISION}/{VOICE}")
config = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json", revision=REVISION)).read_bytes())

# Piper marks the start with "^" and the end with "$", and puts "_" between symbols.
ids = [config["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{PHONEMES}$")]
scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
audio = model(input=[ids], input_lengths=[len(ids)], scales=scales, rng=jax.random.key(0))

rate = config["audio"]["sample_rate"]
with wave.open("speech.wav", "wb") as file:
    file.setparams((1, 2, rate, 0, "NONE", ""))
    file.writeframes((np.asarray(audio) * 32767).astype(np.int16).tobytes())
print(f"wrote {audio.size / rate:.2f} seconds to speech.wav")
