"""Whether it takes knowledge of language to get from one token's text to another's."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache

from sinklens.analyses.census import english

HE = frozenset({"he", "him", "his", "himself"})
SHE = frozenset({"she", "her", "hers", "herself"})
THEY = frozenset({"they", "them", "their", "theirs", "themselves"})
PERSONS = (
    frozenset({"i", "me", "my", "mine", "myself"}),
    frozenset({"we", "us", "our", "ours", "ourselves"}),
    frozenset({"you", "your", "yours", "yourself", "yourselves"}),
    frozenset({"it", "its", "itself"}),
    HE,
    SHE,
    THEY,
)
# Without case, "i" is more often a letter.
PRONOUNS = frozenset().union(*PERSONS) - {"i"}
AFTER_PLURAL = THEY | {"are", "aren", "were", "weren", "these", "those"}
GENDERED = frozenset(
    {"man", "men", "boy", "father", "son", "brother", "husband", "king", "mr"}
    | {"woman", "women", "girl", "mother", "daughter", "sister", "wife", "queen", "mrs", "ms"}
    | {"lady", "actress", "goddess"}
)
NEGATIONS = frozenset(
    {"not", "n't", "'t", "cannot", "no", "never", "neither", "nor", "without"}
    | {"nothing", "none", "nobody", "nowhere", "rarely", "seldom", "hardly", "scarcely", "barely"}
)
# Words that only ever answer an earlier one, with the words that they answer.
CORRELATIVES = {
    **dict.fromkeys(("nor", "anymore", "whatsoever"), NEGATIONS),
    **dict.fromkeys(("respectively", "alike"), frozenset({"and", "or", "both"})),
}
SUFFIXES = frozenset({"", "e", "y", "s", "es", "ies", "ed", "ied", "ing", "er", "est", "ly"})
CLOSING = dict(zip("([{“‘«（「【\"'`*", ")]}”’»）」】\"'`*", strict=True))
# Japanese mixes these within a word, so going from one to another is no translation.
JAPANESE = frozenset({"CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA"})


def bare(text: str) -> str:
    """A token up to case and surrounding space. A token of spaces alone stays as it is."""
    return text.strip().casefold() or text


def is_word(text: str, length: int = 3) -> bool:
    """Letters and their marks only. A wide character, as in Chinese, is a word in itself."""
    letters = text.strip()
    if not letters or any(unicodedata.category(each)[0] not in "LM" for each in letters):
        return False
    return len(letters) >= length or _is_wide(letters[0])


def share_stem(source: str, target: str) -> bool:
    """Most of their start, or one wide character anywhere."""
    source, target = bare(source), bare(target)
    if any(_is_wide(each) and each in target for each in source):
        return True
    return _shared_start(source, target) >= max(3, 0.6 * min(len(source), len(target)))


def inflects(source: str, target: str) -> bool:
    """The same word with another English ending: walk to walked, cities to city."""
    source, target = bare(source), bare(target)
    shared = _shared_start(source, target)
    return source != target and any(
        source[stem:] in SUFFIXES and target[stem:] in SUFFIXES for stem in range(3, shared + 1)
    )


def changes_script(source: str, target: str) -> bool:
    return is_word(source) and is_word(target) and _script(source) != _script(target)


def translates(source: str, target: str) -> bool:
    """For two words close in meaning: their scripts differ, or just one of them is English."""
    if changes_script(source, target):
        return True
    pairs = (source, target), (target, source)
    crosses = any(bare(one) in english.words() and _is_foreign(other) for one, other in pairs)
    return crosses and not share_stem(source, target)


def refers_back(target: str) -> bool:
    """A pronoun or a correlative, whatever came before it."""
    word = bare(target)
    return word in PRONOUNS or word in CORRELATIVES or word == "than"


def agrees(source: str, target: str) -> bool:
    """A word to a pronoun, verb or correlative that suits it: we to our, teams to were."""
    word, answer = bare(source), bare(target)
    if word == answer:
        return False
    if any(word in person and answer in person for person in PERSONS):
        return True
    if answer in AFTER_PLURAL:
        return english.is_plural(word)
    if answer in HE or answer in SHE:
        # The word list has names, but not their genders.
        is_name = source.strip().istitle() and len(word) > 3 and word in english.words()
        return is_name or word in GENDERED
    if answer == "than":
        return english.is_comparative(word)
    return word in CORRELATIVES.get(answer, ())


def collocates(source: str, target: str) -> bool:
    """The target is a word that often comes next: on to behalf."""
    return target[0] == " " and f"{bare(source)} {bare(target)}" in english.collocations()


def closes(source: str, target: str) -> bool:
    """An opening bracket or quotation mark to its closing one, which takes no space before it."""
    if target[0].isspace() or bare(source) == bare(target):
        return False
    return any(CLOSING[mark] in target for mark in source if mark in CLOSING)


class Lexicon:
    """The words of a vocabulary, looked up by their endings."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._backwards = sorted({bare(text)[::-1] for text in texts if is_word(text)})

    def completes(self, source: str, target: str) -> bool:
        """The target ends a word that the source begins, even with a gap: F to ruary."""
        start = bare(source)
        if target != bare(target) or not is_word(target) or target in start:
            return False
        ending = target[::-1]
        first = bisect_right(self._backwards, ending)
        words = self._backwards[first : bisect_left(self._backwards, ending + chr(0x10FFFF))]
        if ending + start[::-1] in words:
            return True
        # Some word begins with any letter and ends in "ing", so one match is not enough.
        return 3 * sum(word.endswith(start[::-1]) for word in words) >= max(1, len(words))


@cache
def english_lexicon() -> Lexicon:
    """It has long words that a vocabulary holds only in pieces, such as Fahrenheit."""
    return Lexicon(english.words())


def _is_foreign(text: str) -> bool:
    # A capital may be a name, and a token without a space the middle of an English word.
    whole = text[0] == " " and text.islower() and is_word(text, 4)
    return whole and not english.begins_word(bare(text))


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W"


def _shared_start(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)


def _script(word: str) -> str:
    name = unicodedata.name(word.strip()[0], "UNKNOWN").split()[0]
    return "CJK" if name in JAPANESE else name
