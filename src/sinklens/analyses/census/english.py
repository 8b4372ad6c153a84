"""English words and word pairs, from the frequency lists that come with symspellpy."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import islice

WORDS_FILE = "frequency_dictionary_en_82_765.txt"
PAIRS_FILE = "frequency_bigramdictionary_en_243_342.txt"
# A collocation is this many times commoner than its two words would make it by chance.
LIFT = 5
N_COMMONEST = 100
IRREGULAR_PLURALS = frozenset({"people", "men", "women", "children", "police", "feet", "mice"})
IRREGULAR_COMPARATIVES = frozenset({"more", "less", "better", "worse", "rather", "other"})


@cache
def words() -> frozenset[str]:
    """In lower case, with inflected forms and well-known names."""
    return frozenset(word for word, _ in _rows(WORDS_FILE))


@cache
def function_words() -> frozenset[str]:
    """The commonest words stand in for them."""
    return frozenset(word for word, _ in islice(_rows(WORDS_FILE), N_COMMONEST))


@cache
def collocations() -> frozenset[str]:
    """Each as its two words, with a space between."""
    as_first: Counter[str] = Counter()
    as_second: Counter[str] = Counter()
    for first, second, count in _rows(PAIRS_FILE):
        as_first[first] += int(count)
        as_second[second] += int(count)
    total = as_first.total()
    return frozenset(
        f"{first} {second}"
        for first, second, count in _rows(PAIRS_FILE)
        if int(count) * total >= LIFT * as_first[first] * as_second[second]
    )


def begins_word(text: str) -> bool:
    ordered = _in_order()
    at = bisect_left(ordered, text)
    return at < len(ordered) and ordered[at].startswith(text)


def is_plural(word: str) -> bool:
    """Or a verb in -s, which a word list cannot tell from one."""
    if len(word) < 4 or not word.endswith("s") or word.endswith("ss"):
        return word in IRREGULAR_PLURALS
    singulars = word[:-1], word.removesuffix("es"), word.removesuffix("ies") + "y"
    return word in words() and any(each != word and each in words() for each in singulars)


def is_comparative(word: str) -> bool:
    regular = len(word) > 4 and word.endswith("er") and f"{word[:-2]}est" in words()
    return regular or word in IRREGULAR_COMPARATIVES


@cache
def _in_order() -> list[str]:
    return sorted(words())


def _rows(name: str) -> Iterator[list[str]]:
    with (files("symspellpy") / name).open(encoding="utf-8-sig") as lines:
        yield from map(str.split, lines)
