"""Downloads SmolLM2, and has onnxruntime-genai export it to a folder. Other examples use this."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

source = snapshot_download(
    REPOSITORY, revision=REVISION, allow_patterns=["*.json", "*.safetensors"]
)
tokenizer = Tokenizer.from_file(f"{source}/tokenizer.json")


def exported(precision="fp32"):
    path = Path(f"smollm2-{precision}", "model.onnx")
    if not path.exists():
        print(f"Exporting the model to {path}...", file=sys.stderr)
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        options = ["-i", source, "-o", path.parent, "-p", precision]
        options += ["--extra_options", "hf_token=false"]
        quiet = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        subprocess.run([*builder, *options], check=True, stdout=subprocess.DEVNULL, env=quiet)
    return path


def prompt(question):
    return tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids


if __name__ == "__main__":
    print(exported(*sys.argv[1:]))
