"""What a reader must know before the findings can be taken at their word."""

from sinklens.results.lookup import Results

_PROMPT_SETTINGS = ("filler", "place", "instruction", "template", "assistant_opening")
_NOTHING_ADDED = (
    "No tokens were added to the prompts, so this shows the model by itself and under any "
    "conditions of your own."
)
_AFTER = (
    "The filler comes after the question, so 'question tokens' here are only what follows it: the "
    "template's tail or the answer cue. The question itself cannot see the filler."
)


def caveats(results: Results) -> list[str]:
    """Return the sentences that lead the findings."""
    sentences = []
    of_prompts = [result for result in results.values() if "window_tokens" not in result.attrs]
    if unfilled := [
        result.attrs["topic"] for result in of_prompts if "tokens_added" in result.attrs
    ]:
        is_mixed = any("filler" in (*result.attrs, *result.dims) for result in of_prompts)
        where = f" That goes for {', '.join(dict.fromkeys(unfilled))} only." if is_mixed else ""
        sentences.append(_NOTHING_ADDED + where)
    by_layer = [result for result in results.values() if {"prompt", "layer"} <= set(result.dims)]
    if any(result.attrs.get("place") == "after" for result in by_layer):
        sentences.append(_AFTER)
    return sentences


def mismatch(results: Results) -> str | None:
    """Return a warning, if the results were measured on prompts that were built differently."""
    results = {key: result for key, result in results.items() if "own_prompts" not in result.attrs}
    differing = [
        name
        for name in _PROMPT_SETTINGS
        if len({result.attrs[name] for result in results.values() if name in result.attrs}) > 1
    ]
    if not differing:
        return None
    return (
        f"These results differ in their {' and '.join(differing)}, so they are not of one "
        "experiment: compare them with care. The report's settings give each one's value."
    )
