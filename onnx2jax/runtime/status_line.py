"""`StatusLine`: tells someone at a terminal or a notebook what a long wait is for."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

from onnx2jax.jax_support.settings import setting

PATIENCE = 3.0
"""A wait of fewer seconds shows nothing."""

_screen = threading.Lock()  # The outermost wait has the line.


class StatusLine:
    """Counts the seconds on standard error, from `start` to the end of the `with` block."""

    def __init__(self, activity: str) -> None:
        self.activity = activity
        self.running: list[tuple[threading.Event, threading.Thread]] = []

    def start(self) -> "StatusLine":
        if _is_watched(sys.stderr) and _screen.acquire(blocking=False):
            done = threading.Event()
            thread = threading.Thread(target=self._show, args=(sys.stderr, done), daemon=True)
            thread.start()
            self.running.append((done, thread))
        return self

    def started_by(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function for `jax.jit`, which calls it only when it has something to compile."""

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            self.start()
            return function(*args, **kwargs)

        return traced

    def stop(self) -> None:
        running, self.running = self.running, []
        for done, thread in running:
            done.set()
            thread.join()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _show(self, stream: TextIO, done: threading.Event) -> None:
        start, text = time.monotonic(), ""
        try:
            while not done.wait(1 if text else PATIENCE):
                text = f"onnx2jax: {self.activity}, {time.monotonic() - start:.0f} s"
                print(f"\r{text}", end="", file=stream, flush=True)
            if text:
                print(f"\r{' ' * len(text)}\r", end="", file=stream, flush=True)
            if text and self.activity == "compiling" and not setting("jax_compilation_cache_dir"):
                _name_cache(stream)
        finally:
            _screen.release()


@functools.cache
def _name_cache(stream: TextIO) -> None:
    advice = "set JAX_COMPILATION_CACHE_DIR to a folder, and later runs will reuse what is compiled"
    print(f"onnx2jax: {advice}", file=stream, flush=True)


def _is_watched(stream: Any) -> bool:
    is_notebook = type(stream).__module__.startswith("ipykernel")
    is_open = hasattr(stream, "isatty") and not getattr(stream, "closed", False)
    return is_notebook or (is_open and stream.isatty())
