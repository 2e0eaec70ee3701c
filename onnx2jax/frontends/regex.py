"""Compiles regular expressions with RE2, as ONNX and TensorFlow do. RE2 runs in linear time."""

from typing import Any


def compiled(pattern: str, longest_match: bool = False) -> Any:
    import re2  # Imported late, since few models need it.

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(f"the regular expression {pattern!r} is not valid RE2: {cause}") from None
