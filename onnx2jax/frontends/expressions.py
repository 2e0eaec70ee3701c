"""Compiles a model's regular expressions. Both formats mean RE2's, which run in linear time."""

from typing import Any


def compiled(pattern: str, longest_match: bool = False) -> Any:
    import re2  # Few models need it, so the others do not wait for it to load.

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(f"the regular expression {pattern!r} is not valid RE2: {cause}") from None
