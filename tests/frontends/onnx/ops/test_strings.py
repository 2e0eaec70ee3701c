import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.ml_models import assert_all_match, side_by_side, texts
from tests.helpers.onnx_models import assert_close, assert_matches, run_onnxruntime, single_node


def check(x, op, cases, domain="", opset=21):
    assert_all_match(x, [(op, case) for case in cases], domain=domain, opset=opset, jit=False)


def test_concat_broadcasts():
    assert_matches(
        *single_node("StringConcat", [texts(["a"], ["é"]), texts("", "x", "yz")]), jit=False
    )


def test_split():
    cases = [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": ", ", "maxsplit": 1}]
    check(texts([" a  b c ", "a,,b, c, d"], ["", "é"]), "StringSplit", cases)


@pytest.mark.parametrize("x", [texts("The", "Éa", "the", "ß İ ΟΔΟΣ"), texts(["the", "THE"])])
def test_normalizer(x):
    cases = [
        {"case_change_action": action, "is_case_sensitive": exact, "stopwords": ["the"]}
        for action in ("NONE", "LOWER", "UPPER")
        for exact in (0, 1)
    ]
    check(x, "StringNormalizer", [case | {"locale": "C.UTF-8"} for case in cases])


PATTERNS = [
    *(
        r"\w+",
        r"\d{2,3}",
        r"\S+\s\S+",
        r"[^\W\d]+",
        r"[[:alpha:]]+",
        r"[[:^digit:] ]*",
        r"[]a-c-]+",
    ),
    *(
        r"\pL+",
        r"\p{Lu}\p{^Lu}*",
        r"\PN+",
        r"(?i)éa|ABC",
        r"a(?i:B)c",
        r"(?i)[^a]+",
        r"(?s).+",
        ".*",
    ),
    *(
        r"^abc$",
        r"abc$\n",
        r"(?m)abc$\n^",
        r"\Aa.*\z",
        r".*\bb\b.*",
        r"a\B.*",
        r"\Qa.b\E+",
        "a{,2}",
    ),
    *(
        r"(?P<n>a|ab)(c|bc)?",
        r"\x61\x{62}\143",
        r"(a*)*b?c??",
        r"(|a)+",
        r"a\.b",
        r"\d{2}",
        r"a{2,}",
        r"\p{Arabic}+",
    ),
]


def test_regular_expressions_mean_what_they_do_in_re2():
    x = texts(
        *["abc", "ABC", "aBc", "Éa", "é", "12", "1234", "٣٣", "a.b", "a.bb", "a{,2}", "]-a", "aaa"],
        "",
        "abc\n",
        "a b",
    )
    check(x, "RegexFullMatch", [{"pattern": pattern} for pattern in PATTERNS])


def test_a_pattern_that_would_backtrack_for_ever():
    check(texts("a" * 200, "a" * 200 + "b"), "RegexFullMatch", [{"pattern": "(a+)+(a|aa)*b"}])


@pytest.mark.parametrize(
    "pattern",
    [
        "(a",
        "a)",
        "[a",
        "*",
        "a**",
        r"(a)\1",
        "(?=a)",
        "[z-a]",
        "a{1001}",
        r"\p{Nothing}",
        "(a{999}){999}",
    ],
)
def test_bad_patterns_are_refused(pattern, capfd):
    proto = side_by_side(
        x := texts("a"), [("RegexFullMatch", {"pattern": pattern})], domain="", opset=21
    )
    with pytest.raises(onnx2jax.Onnx2JaxError, match="regular expression"):
        onnx2jax.convert(proto)(x)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("x", [texts(["ab abc, é_x"], ["a;;bcd  e"], [""]), texts("", "")])
def test_tokenizer(x):
    ways = [
        {"tokenexp": r"ab|abc|\w+?"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": r"a*|é."},
        {"separators": [" +", "[,;]"]},
        {"separators": [r";*"]},
        {"separators": [r"\b"]},
    ]
    cases = [way | {"mincharnum": n, "mark": n - 1} for way in ways for n in (1, 2)]
    cases += [{"tokenexp": "ab|b ab|abc|c, é_", "mincharnum": 4, "mark": 0}]
    cases += [
        way | {"mincharnum": 1, "mark": 1} for way in ({"tokenexp": "."}, {"separators": [""]})
    ]
    check(x, "Tokenizer", [case | {"pad_value": "#"} for case in cases], "com.microsoft", 1)


def gram_cases(convert, pool_name):
    rng = np.random.default_rng(0)
    groups = [
        rng.permutation(list(np.ndindex(*[5] * n)))[:m] for n, m in ((1, 3), (2, 20), (3, 60))
    ]
    common = {
        pool_name: [convert(item) for group in groups for item in group.flat],
        "ngram_counts": [0, 3, 43],
        "ngram_indexes": rng.permutation(90)[:83],
        "weights": rng.uniform(size=83),
    }
    names = ("mode", "min_gram_length", "max_gram_length", "max_skip_count")
    settings = [("TF", 1, 3, 0), ("IDF", 1, 2, 2), ("TFIDF", 2, 3, 50)]
    return [("TfIdfVectorizer", common | dict(zip(names, s, strict=True))) for s in settings]


def test_counting_integer_grams_inside_jit():
    x = np.random.default_rng(1).integers(6, size=(3, 12))
    proto = side_by_side(x, gram_cases(int, "pool_int64s"), domain="", opset=21)
    assert_close(jax.jit(onnx2jax.convert(proto))(x), run_onnxruntime(proto, {"x": x}))


@pytest.mark.parametrize("shape", [(3, 12), (7,), (2, 1), (2, 0)])
def test_counting_string_grams(shape):
    x = np.random.default_rng(1).integers(6, size=shape).astype(str).astype(object)
    assert_all_match(x, gram_cases(str, "pool_strings"), domain="", opset=21, jit=False)
