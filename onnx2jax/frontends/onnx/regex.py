"""Regular expressions in RE2's syntax, which ONNX prescribes.

Python's `re` reads some of that syntax otherwise, prefers the first alternative to the longest,
and can take exponential time on a pattern from a model file. This builds an automaton instead.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NoReturn

MAX_REPEAT = 1000
MAX_STATES = 100_000
MAX_STEPS_CACHED = 10_000

CharTest = Callable[[str], bool]
Assertion = Callable[[str, str], bool]
"""A test of the characters before and after a position. At an end of the text, one is empty."""
Tree = tuple[Any, ...]

# Pairs of a first and a last character. As in RE2, all of these are ASCII.
_NAMED = {
    **{"alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "digit": "09"},
    **{"cntrl": "\0\x1f\x7f\x7f", "graph": "!~", "lower": "az", "print": " ~", "upper": "AZ"},
    **{"punct": "!/:@[`{~", "space": "\t\r  ", "word": "09AZaz__", "xdigit": "09AFaf"},
}
_SHORTHANDS = {"d": _NAMED["digit"], "s": "\t\n\f\r  ", "w": _NAMED["word"]}
_CONTROLS = dict(zip("aftnrv", "\a\f\t\n\r\v", strict=True))


def _in_ranges(ends: str) -> CharTest:
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    return lambda c: any(low <= c <= high for low, high in pairs)


_is_word = _in_ranges(_NAMED["word"])
_ASSERTIONS: dict[str, Assertion] = {
    "A": lambda before, _: not before,
    "z": lambda _, after: not after,
    "^": lambda before, _: before in ("", "\n"),
    "$": lambda _, after: after in ("", "\n"),
    "b": lambda before, after: _is_word(before) != _is_word(after),
    "B": lambda before, after: _is_word(before) == _is_word(after),
}


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0
        self.flags: set[str] = set()

    def parse(self) -> Tree:
        tree = self.alternatives()
        return tree if self.at == len(self.pattern) else self.fail("an unmatched ')'")

    def fail(self, problem: str) -> NoReturn:
        raise ValueError(f"the regular expression {self.pattern!r} has {problem} near {self.at}")

    def take(self, syntax: str) -> re.Match[str] | None:
        match = re.compile(syntax, re.DOTALL | re.ASCII).match(self.pattern, self.at)
        self.at = match.end() if match else self.at
        return match

    def alternatives(self) -> Tree:
        options: list[list[Tree]] = [[]]
        while not self.take(r"(?=\)|\Z)"):
            if self.take(r"\|"):
                options.append([])
            elif quoted := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
                options[-1] += [("char", self.folded(c.__eq__)) for c in quoted[1]]
            elif flags := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self.flags = (self.flags | set(flags[1])) - set(flags[2] or "")
            elif bounds := self.bounds():
                if not options[-1] or self.bounds():
                    self.fail("a misplaced repetition")
                options[-1][-1] = ("repeat", options[-1][-1], *bounds)
            else:
                options[-1].append(self.atom())
        return ("any", *(("all", *items) for items in options))

    def bounds(self) -> tuple[int, int | None] | None:
        # Being lazy changes neither a full match nor the longest one.
        if mark := self.take(r"([*+?])\??"):
            return int(mark[1] == "+"), 1 if mark[1] == "?" else None
        if not (counts := self.take(r"\{(\d+)(,(\d*))?\}\??")):
            return None
        low = int(counts[1])
        high = int(counts[3]) if counts[3] else None if counts[2] else low
        if not low <= (low if high is None else high) <= MAX_REPEAT:
            self.fail("a bad count of repetitions")
        return low, high

    def atom(self) -> Tree:
        if group := self.take(r"\((?:\?P?<\w+>|\?([imsU]*)(?:-([imsU]+))?:|(?!\?))"):
            outer = self.flags
            self.flags = (outer | set(group[1] or "")) - set(group[2] or "")
            tree, self.flags = self.alternatives(), outer
            return tree if self.take(r"\)") else self.fail("an unclosed '('")
        if self.take(r"\("):
            self.fail("a kind of group that RE2 lacks")
        if mark := self.take(r"\\([AzbB])|([$^])"):
            at_lines = mark[1] or "m" in self.flags
            return "assert", _ASSERTIONS[mark[0][-1] if at_lines else "Az"[mark[2] == "$"]]
        if self.take(r"\."):
            return "char", bool if "s" in self.flags else "\n".__ne__
        if bracket := self.take(r"\[(\^?)"):
            tests = [self.member()]
            while not self.take(r"\]"):
                tests.append(self.member())
            return "char", lambda c: any(test(c) for test in tests) != bool(bracket[1])
        return "char", self.escaped_class() or self.folded(self.character().__eq__)

    def member(self) -> CharTest:
        if named := self.take(r"\[:(\^?)(\w+):\]"):
            ends = _NAMED.get(named[2]) or self.fail(f"the unknown class {named[2]}")
            return self.folded(_in_ranges(ends), negated=bool(named[1]))
        if test := self.escaped_class():
            return test
        low = self.character()
        high = self.character() if self.take(r"-(?!\])") else low
        return self.folded(_in_ranges(low + high)) if low <= high else self.fail("a bad range")

    def escaped_class(self) -> CharTest | None:
        if short := self.take(r"\\([dswDSW])"):
            return self.folded(_in_ranges(_SHORTHANDS[short[1].lower()]), short[1].isupper())
        if not (named := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        name, negated = named[3] or named[4], (named[1] == "P") != bool(named[2])
        if not re.fullmatch(
            "Any|C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[c-fios]?|S[ckmo]?|Z[lps]?", name
        ):
            self.fail(f"the class {name}, but only general categories such as Lu are supported,")

        def test(c: str) -> bool:
            category = unicodedata.category(c)
            return name == "Any" or (category.startswith(name) and category != "Cn")

        return self.folded(test, negated)

    def character(self) -> str:
        if code := self.take(r"\\x(?:\{([0-9a-fA-F]{1,6})\}|([0-9a-fA-F]{2}))"):
            return chr(int(code[1] or code[2], 16))
        if code := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(code[1], 8))
        if control := self.take(r"\\([aftnrv])"):
            return _CONTROLS[control[1]]
        plain = self.take(r"\\[^0-9A-Za-z]|[^\\]")
        return plain[0][-1] if plain else self.fail("a bad escape or an unclosed '['")

    def folded(self, test: CharTest, negated: bool = False) -> CharTest:
        """The test, blind to case if the flags say so."""
        if "i" not in self.flags:
            return lambda c: test(c) != negated
        return lambda c: (
            negated
            != any(test(form) for form in (c, c.lower(), c.upper(), c.casefold()) if len(form) == 1)
        )


class Pattern:
    """A nondeterministic automaton. State 0 accepts, and each other has a test and successors."""

    def __init__(self, pattern: str) -> None:
        self._states: list[tuple[str, Any, list[int]]] = [("fork", None, [])]
        self._start = frozenset([self._build(_Parser(pattern).parse(), 0)])
        self._step = lru_cache(MAX_STEPS_CACHED)(self._advance)

    def longest(self, text: str, start: int = 0) -> int | None:
        """Where the longest match that begins at `start` ends."""
        states, end, before = self._start, None, text[start - 1] if start else ""
        for at in range(start, len(text) + 1):
            after = text[at : at + 1]
            accepts, states = self._step(states, before, after)
            end, before = at if accepts else end, after
            if not states:
                break
        return end

    def spans(self, text: str, shortest: int = 0) -> Iterator[tuple[int, int]]:
        """The leftmost longest matches that have at least `shortest` characters."""
        start = 0
        while start < len(text):
            end = self.longest(text, start)
            if end is None or end - start < shortest:
                start += 1
            else:
                yield start, end
                start = max(end, start + 1)

    def _add(self, kind: str, test: Any, *successors: int) -> int:
        if len(self._states) > MAX_STATES:
            raise ValueError(f"the regular expression needs over {MAX_STATES:,} states")
        self._states.append((kind, test, list(successors)))
        return len(self._states) - 1

    def _build(self, tree: Tree, then: int) -> int:
        """Adds the states that match `tree` and go on to `then`. Returns the first."""
        kind, *parts = tree
        if kind == "any":
            return self._add("fork", None, *(self._build(part, then) for part in parts))
        if kind == "all":
            for part in reversed(parts):
                then = self._build(part, then)
            return then
        if kind != "repeat":
            return self._add(kind, parts[0], then)
        (item, low, high), first = parts, then
        if high is None:
            first = self._add("fork", None, then)
            self._states[first][2].append(self._build(item, first))
        for _ in range((high or 0) - low):
            first = self._add("fork", None, then, self._build(item, first))
        return self._build(("all", *[item] * low), first)

    def _advance(self, states: frozenset[int], before: str, after: str) -> tuple[bool, frozenset]:
        """Whether a match ends between two characters, and the states once the second is read."""
        seen, stack, following = set(states), list(states), set[int]()
        while stack:
            kind, test, successors = self._states[stack.pop()]
            if kind == "char":
                following.update(successors if after and test(after) else ())
            elif kind == "fork" or test(before, after):
                stack += set(successors) - seen
                seen.update(successors)
        return 0 in seen, frozenset(following)


@lru_cache(maxsize=64)
def compiled(pattern: str) -> Pattern:
    return Pattern(pattern)
