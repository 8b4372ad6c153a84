"""Whether it takes knowledge of language to get from one token's text to another's."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

PRONOUNS = frozenset(
    {"me", "my", "mine", "myself", "we", "us", "our", "ours", "ourselves"}
    | {"you", "your", "yours", "yourself", "yourselves", "it", "its", "itself"}
    | {"he", "him", "his", "himself", "she", "her", "hers", "herself"}
    | {"they", "them", "their", "theirs", "themselves"}
)
# Words that only ever answer an earlier one: more ... than, neither ... nor.
CORRELATIVES = frozenset({"than", "nor", "anymore", "respectively"})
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


def agrees(source: str, target: str) -> bool:
    """A word to a pronoun or a correlative. Whether it is the right one is not checked."""
    answer = bare(target) in PRONOUNS or bare(target) in CORRELATIVES
    word = is_word(source) or bare(source) in PRONOUNS or source.strip() == "I"
    return answer and word and bare(source) != bare(target)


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


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W"


def _shared_start(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)


def _script(word: str) -> str:
    name = unicodedata.name(word.strip()[0], "UNKNOWN").split()[0]
    return "CJK" if name in JAPANESE else name
