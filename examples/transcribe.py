"""Transcribes up to 30 seconds of speech with Whisper: a WAV file, by default that of speak.py."""

import sys

from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoProcessor

import onnx2jax

REPOSITORY, REVISION = "Xenova/whisper-tiny", "5332fcc35e32a33b86612b9a57a89be7906102b1"
RATE = 16_000

rate, samples = wavfile.read(sys.argv[1] if sys.argv[1:] else "speech.wav")
if len(samples) > 30 * rate:
    sys.exit("Whisper hears at most 30 seconds at a time; cut the file.")
sound = resample_poly(samples.reshape(len(samples), -1).mean(1), RATE, rate)
sound = (sound - sound.mean()) / max(abs(sound).max(), 1e-9)

processor = AutoProcessor.from_pretrained(REPOSITORY, revision=REVISION)
lm = onnx2jax.Decoder.load(f"hf://{REPOSITORY}@{REVISION}/onnx/decoder_model_merged.onnx")
features = processor(sound, sampling_rate=RATE, return_tensors="np").input_features
tokens = lm.generate(features, 200)[0].tolist()
print(
    processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
)
