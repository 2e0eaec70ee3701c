"""Finds the names that some roots need, directly or not."""

from collections.abc import Iterable, Mapping


def reachable(roots: Iterable[str], needs: Mapping[str, Iterable[str]]) -> set[str]:
    """The keys of `needs` that the `roots` lead to."""
    found, stack = set(), list(roots)
    while stack:
        name = stack.pop()
        if name in needs and name not in found:
            found.add(name)
            stack += needs[name]
    return found
