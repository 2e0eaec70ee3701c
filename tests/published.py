"""Published models for tests. A test skips, and says why, only if its download fails."""

import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import published


def _or_skip(download, *args, **kwargs):
    try:
        return Path(download(*args, **kwargs))
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"could not download {args[0]}: {error}")


def hub_file(repo, filename):
    return _or_skip(hf_hub_download, repo, filename)


def hub_folder(repo):
    return _or_skip(snapshot_download, repo, allow_patterns=["*.json", "model.safetensors"])


def model_file(name):
    return _or_skip(published.download, name)
