"""Checks an attribute that picks one of a few named behaviours."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

Choice = TypeVar("Choice")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")


def chosen(name: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    check_choice(name, value, choices)
    return choices[value]
