"""Cutting prompts into spans, so that the tokens that they have in common are computed once.

A prompt is cut where it may part from another: after the start that all prompts share in its
condition, before and after the filler, and where a mask or an edit first acts. Two prompts share
the spans up to a cut if they have the same tokens, mask and edits up to it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from sinklens.engine.layers import embed
from sinklens.engine.sizing import longest, most_tokens
from sinklens.engine.spans import Changes, Edit, KVCache, Span
from sinklens.models.backend import Backend
from sinklens.models.masks import NO_MASK, KeyMask
from sinklens.models.parts import Part, require
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import n_shared

# A shorter common start is not worth a span of its own.
_FEWEST_SHARED = 8


@dataclass(frozen=True)
class PromptSpans:
    """The spans of one prompt in one condition, in order of position.

    Attributes:
        shareable: The first spans, which other prompts and conditions may have too.
        private: The rest, which no other has. They always hold the prompt's last token.
    """

    shareable: list[Span]
    private: list[Span]

    @property
    def in_order(self) -> list[Span]:
        return self.shareable + self.private


def needs_whole_prompts(backend: Backend, edits: Sequence[Edit]) -> bool:
    """Return whether a hook or an edit has to see each prompt in one piece.

    An edit with no `first_position` may mix positions, so its prompt cannot be cut.
    """
    return backend.has_user_code or any(edit.first_position is None for edit in edits)


def common_start(
    pairs: Sequence[Pair], condition: str, changes: Changes, shares_questions: bool
) -> int:
    """Return how many first tokens are computed once for all these pairs in this condition."""
    if len(pairs) < 2:
        return 0
    if shares_questions:
        n_common = n_shared(pair.ids(condition)[:-1] for pair in pairs)
    else:
        n_common = n_shared(pair.context(condition) for pair in pairs)
    # Prompts also part where a mask or an edit that is not the same for all of them first acts.
    masks = set(map(changes.mask_of, pairs))
    if len(masks) > 1:
        n_common = min(n_common, *(mask.first_query for mask in masks))
    indices = {pair.index for pair in pairs}
    for edit in changes.edits:
        if edit.pair_index in indices:
            n_common = min(n_common, edit.first_position or 0)
    return n_common if n_common >= _FEWEST_SHARED else 0


def check_can_mask(backend: Backend, mask: KeyMask) -> None:
    """Refuse a mask for a model in which hidden tokens would still reach later ones."""
    if mask.of_recurrent_layers.hidden:
        require(backend, [Part.KEY_MASKS], "Hiding keys from attention")


class SpanMaker:
    """Makes the spans of a batch of pairs, and reuses those that it has already made.

    Args:
        backend: What embeds the tokens.
        pairs: The batch.
        shares_questions: Whether tokens after the filler may be shared too. They may not be where
            each prompt's question is compared between conditions.
    """

    def __init__(self, backend: Backend, pairs: Sequence[Pair], shares_questions: bool) -> None:
        self._backend, self._pairs, self._shares_questions = backend, pairs, shares_questions
        self._n_common: dict[str, int] = {}
        self._spans_up_to: dict[Hashable, list[Span]] = {}

    def spans(
        self, pair: Pair, condition: str, changes: Changes, answer: tuple[int, ...] = ()
    ) -> PromptSpans:
        """Return the pair's spans in this condition, with the tokens of `answer` at the end."""
        ids, mask = tuple(pair.ids(condition)), changes.mask_of(pair)
        check_can_mask(self._backend, mask)
        if condition not in self._n_common:
            self._n_common[condition] = common_start(
                self._pairs, condition, changes, self._shares_questions
            )
        edits = [edit for edit in changes.edits if edit.pair_index in (None, pair.index)]
        if needs_whole_prompts(self._backend, edits):
            # The prompt runs as in `model(tokens)`, and the answer after it as in generation.
            cache = KVCache()
            spans = [embed(self._backend, ids, cache, edits=edits, masks=[mask])]
            if answer:
                spans.append(
                    embed(self._backend, answer, cache, start=len(ids), edits=edits, masks=[mask])
                )
            return PromptSpans([], spans)

        shareable: list[Span] = []
        for cut in self._cuts(pair, condition, mask, edits):
            mask_so_far = mask if mask.first_query < cut else NO_MASK
            edits_so_far = tuple(edit for edit in edits if (edit.first_position or 0) < cut)
            key = ids[:cut], mask_so_far, edits_so_far
            if key not in self._spans_up_to:
                added = self._continue(shareable, ids[:cut], cut, mask_so_far, edits_so_far)
                self._spans_up_to[key] = shareable + added
            shareable = self._spans_up_to[key]
        # The question is cut alike in every condition, so that its queries can be compared.
        n_keys = longest([pair]) + len(answer)
        return PromptSpans(shareable, self._continue(shareable, ids + answer, n_keys, mask, edits))

    def _cuts(self, pair: Pair, condition: str, mask: KeyMask, edits: Sequence[Edit]) -> list[int]:
        """Return the positions at which this prompt's shareable spans end, in order."""
        context = pair.context(condition)
        cuts = {self._n_common[condition], pair.filler_slice(condition).start}
        # Where another condition's context is the start of this one, they share it.
        for other_context in map(pair.context, pair.fillers):
            if context[: len(other_context)] == other_context:
                cuts.add(len(other_context))
        first_change = min([mask.first_query, *(edit.first_position or 0 for edit in edits)])
        is_worth_sharing = _FEWEST_SHARED <= first_change < len(context) + len(pair.question)
        if first_change < max(cuts) or (self._shares_questions and is_worth_sharing):
            cuts.add(first_change)
        return sorted(cuts - {0})

    def _continue(
        self,
        earlier: list[Span],
        ids: tuple[int, ...],
        n_keys: int,
        mask: KeyMask,
        edits: Sequence[Edit],
    ) -> list[Span]:
        """Return spans for the ids that follow `earlier`, each short enough that its attention over
        `n_keys` keys fits in memory.
        """
        first = earlier[-1].stop if earlier else 0
        cache = KVCache(earlier[-1].cache if earlier else None, first)
        backend, size = self._backend, most_tokens(self._backend.cfg, n_keys)
        return [
            embed(backend, ids[start : start + size], cache, start=start, masks=[mask], edits=edits)
            for start in range(first, len(ids), size)
        ]
