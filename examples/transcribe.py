"""Transcribes up to 30 seconds of English with Whisper: a WAV file, by default that of speak.py."""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.io import wavfile
from scipy.signal import resample_poly
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor

import onnx2jax

REPOSITORY, REVISION = "Xenova/whisper-tiny", "5332fcc35e32a33b86612b9a57a89be7906102b1"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
RATE = 16_000


def download(name):
    return hf_hub_download(REPOSITORY, name, revision=REVISION)


rate, samples = wavfile.read(sys.argv[1] if sys.argv[1:] else "speech.wav")
if len(samples) > 30 * rate:
    sys.exit("Whisper hears at most 30 seconds at a time; cut the file.")
sound = resample_poly(samples.reshape(len(samples), -1).mean(1), RATE, rate)
sound = (sound - sound.mean()) / max(np.abs(sound).max(), 1e-9)
features = WhisperFeatureExtractor()(sound, sampling_rate=RATE, return_tensors="np")

encoder = onnx2jax.convert(download("onnx/encoder_model.onnx"), outputs=["last_hidden_state"])
decoder = onnx2jax.Decoder(onnx2jax.convert(download("onnx/decoder_model_merged.onnx")), 448)
tokenizer = Tokenizer.from_file(download("tokenizer.json"))

tokens = decoder.generate(
    [list(map(tokenizer.token_to_id, PROMPT))],
    200,
    stop=tokenizer.token_to_id("<|endoftext|>"),
    encoder_hidden_states=encoder(features["input_features"]),
)
print(tokenizer.decode(tokens[0].tolist()).strip())
