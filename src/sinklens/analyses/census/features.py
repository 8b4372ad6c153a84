"""What a head's salient mappings show, as a few named numbers between 0 and 1."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from jaxtyping import Float, Int
from torch import Tensor

from sinklens.analyses.census import english, grammar
from sinklens.analyses.census.grammar import bare, is_word
from sinklens.analyses.census.meaning import Meanings

FEATURES = (
    "copy",
    "alike_spelling",
    "grammar",
    "related_first",
    "related_targets",
    "alike_targets",
    "commonest_target",
    "shared_targets",
    "word_sources",
    "function_sources",
)
# How every piece of a multi-byte character decodes. Equal texts then say nothing.
BROKEN = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    """A model's tokens, as texts and as vectors. A token is named by its row in both."""

    def __init__(self, texts: Sequence[str], vectors: Float[Tensor, "token d_model"]) -> None:
        self.texts = texts
        self._lexicon, self._meanings = grammar.Lexicon(texts), Meanings(vectors)

    def features(
        self, sources: Int[Tensor, " source"], targets: Int[Tensor, "source target"]
    ) -> dict[str, float]:
        """The features of one head's mappings."""
        close = self._meanings.are_close(sources, targets).tolist()
        mappings = [
            (self.texts[source], [self.texts[target] for target in row], near)
            for source, row, near in zip(sources.tolist(), targets.tolist(), close, strict=True)
        ]
        related = [
            [is_close and _differ(source, text) for text, is_close in zip(row, near, strict=True)]
            for source, row, near in mappings
        ]
        counts = Counter(text for _, row, _ in mappings for text in set(row) if BROKEN not in text)
        rows = map(set, targets.tolist())
        return {
            "copy": fmean(_copies(source, row[0]) for source, row, _ in mappings),
            "alike_spelling": fmean(
                _alike_spelling(source, text) for source, row, _ in mappings for text in row
            ),
            "grammar": fmean(self._is_grammar(*mapping) for mapping in mappings),
            "related_first": fmean(row[0] for row in related),
            "related_targets": fmean(map(fmean, related)),
            "alike_targets": self._meanings.likeness(targets),
            "commonest_target": max(counts.values(), default=0) / len(mappings),
            "shared_targets": fmean(bool(one & other) for one, other in combinations(rows, 2)),
            "word_sources": fmean(_is_whole(source) for source, _, _ in mappings),
            "function_sources": fmean(
                bare(source) in english.function_words() for source, _, _ in mappings
            ),
        }

    def _is_grammar(self, source: str, targets: list[str], close: list[bool]) -> bool:
        # One feature for all these rules: each alone has too few heads to fit a weight to.
        first = targets[0]
        if any(grammar.agrees(source, target) for target in targets):
            return True
        if _copies(source, first):
            return False
        # Copying heads promote other forms of the word too, so these two ask for more.
        copied = any(_copies(source, target) for target in targets)
        translates = close[0] and grammar.translates(source, first)
        if not copied and (translates or grammar.inflects(source, first)):
            return True
        rules = (
            grammar.closes,
            grammar.collocates,
            self._lexicon.completes,
            grammar.english_lexicon().completes,
        )
        return any(rule(source, target) for rule in rules for target in targets)


def _is_whole(source: str) -> bool:
    word = bare(source)
    # The list is English, so other words are taken on trust.
    return is_word(source) and (word in english.words() or not word.isascii())


def _copies(source: str, target: str) -> bool:
    return bare(source) == bare(target) and BROKEN not in target


def _alike_spelling(source: str, target: str) -> bool:
    # Neighbouring numbers begin alike because of what they mean.
    if source.strip().isdigit():
        return _copies(source, target)
    same_initial = bare(source)[0] == bare(target)[0] != BROKEN
    return same_initial or grammar.share_stem(source, target)


def _differ(source: str, target: str) -> bool:
    """Two numbers, or two words that neither spelling nor grammar connects."""
    if bare(source) == bare(target):
        return False
    if source.strip().isdigit() and target.strip().isdigit():
        return True
    if not (is_word(source) and is_word(target)) or grammar.refers_back(target):
        return False
    return not (grammar.share_stem(source, target) or grammar.translates(source, target))
