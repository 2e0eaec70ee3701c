"""Follows what names need."""

from collections.abc import Iterable, Mapping


def reachable(roots: Iterable[str], needs: Mapping[str, Iterable[str]]) -> set[str]:
    """Those of the keys of `needs` that the `roots` lead to."""
    found, stack = set(), list(roots)
    while stack:
        name = stack.pop()
        if name in needs and name not in found:
            found.add(name)
            stack += needs[name]
    return found
