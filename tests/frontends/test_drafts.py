"""Saves that are interrupted or killed at each of their steps."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import jax
import onnx
import pytest

import onnx2jax
from onnx2jax.frontends.files import replacing, write_together
from tests.helpers.onnx_models import assert_close, normal, parse

STEPS = "replace", "link", "symlink", "unlink", "mkdir", "rmdir", "fsync", "chmod"


def cut_short(save, limit, is_killed):
    """Whether Ctrl-C came, just after the step `limit`. A killed process takes no further step."""
    steps = itertools.count()

    def watched(function):
        def step(*args, **kwargs):
            number = next(steps)
            if is_killed and number > limit:
                raise KeyboardInterrupt
            try:
                return function(*args, **kwargs)
            finally:
                if number == limit:
                    raise KeyboardInterrupt

        return step

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        for name in STEPS:
            patch.setattr(os, name, watched(getattr(os, name)))
        save()
        return False
    return True


def listing(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("keep", [None, "best"])
def test_an_onnx_model_and_its_data(tmp_path, is_killed, keep):
    proto = parse("g (float[512] x) => (float[2] y) { y = MatMul(x, w) }", w=normal(512, 2))
    onnx.save(proto, tmp_path / "source.onnx", save_as_external_data=True)
    old = onnx2jax.convert(tmp_path / "source.onnx")
    new, seen = jax.tree.map(lambda w: -w, old), []
    for limit in itertools.count():
        path = tmp_path / str(limit) / "m.onnx"
        path.parent.mkdir()
        old.save(path)
        if not cut_short(lambda path=path: new.save(path), limit, is_killed):
            break
        found = onnx2jax.convert(path).params["w"]
        seen.append([(found == m.params["w"]).all() for m in (old, new)].index(True))
        if keep:
            path.rename(path.with_name(keep))
        old.save(path)
        assert len(listing(path.parent)) == (4 if keep else 2)
        assert_close(onnx2jax.convert(path).params, old.params, 0)
        if keep:
            assert_close(onnx2jax.convert(path.with_name(keep)).params, [found], 0)
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("old", [{}, {"data/a": b"0", "data/gone": b"1", "graph": b"2"}])
def test_the_files_of_a_folder(tmp_path, is_killed, old):
    new = {"data/a": b"3", "data/added": b"4", "graph": b"5"}

    def save(files):
        write_together(folder, {name: [data] for name, data in files.items()}, ["data/*"])

    def contents():
        paths = (folder / name for name in listing(folder) if name[0] != ".")
        return {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if p.exists()}

    for limit in itertools.count():
        folder = tmp_path / str(limit)
        if old:
            save(old)
        if not cut_short(lambda: save(new), limit, is_killed):
            break
        assert contents() in (old, new) or not (old or "graph" in contents())
        save({"graph": b"6"})
        assert listing(folder) == ["graph"] and not (folder / "graph").is_symlink()
    assert limit > len(new)


def write(path, data):
    with replacing(path) as stream:
        stream.write(data)


def test_only_a_dead_draft_of_the_same_file_is_cleared(tmp_path):
    assert cut_short(lambda: write(tmp_path / "other", b"0"), 0, is_killed=True)
    Path(tmp_path, ".0123456789abcdef.partial").write_text("the user's")
    others = listing(tmp_path)
    assert cut_short(lambda: write(tmp_path / "m", b"1"), 0, is_killed=True)
    with replacing(tmp_path / "m") as living:
        write(tmp_path / "m", b"2")
        living.write(b"3")
    assert (tmp_path / "m").read_bytes() == b"3"
    assert listing(tmp_path) == [*others, "m"]


def test_a_failed_save_does_not_ruin_what_a_killed_one_left_linked(tmp_path):
    write_together(tmp_path / "m", {"a": [b"0"], "b": [b"1"]}, [])
    for limit in itertools.count():
        folder = shutil.copytree(tmp_path / "m", tmp_path / str(limit))
        cut_short(lambda f=folder: write_together(f, {"a": [b"2"], "b": [b"3"]}, []), limit, True)
        if (folder / "a").is_symlink():
            break
    with pytest.raises(TypeError):
        write_together(folder, {"a": [None]}, [])
    assert listing(folder) == ["a", "b"]
    assert [(folder / name).read_bytes() for name in "ab"] == [b"0", b"1"]
