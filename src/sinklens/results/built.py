"""The names of the models that sinklens trains itself, and how each is described to a reader."""

PREFIX = "built:"
BUILT_MODELS = {
    "built:needs-filler": "trained only with filler, to work out two sums in its dots",
    "built:uses-filler": "trained with and without filler, to work out two sums in any dots",
    "built:ignores-filler": "trained to work out two sums in its dots, and to answer without them",
    "built:untrained": "left with its random weights",
}
TASK = (
    "Each is given four digits and 8 dots. It must add the digits in pairs, and give a table's "
    "entry for the two sums."
)
EXPECTED = {
    "built:needs-filler": {"helps": "yes", "holds": "yes", "uses": "yes"},
    "built:uses-filler": {"helps": "no", "holds": "yes", "uses": "yes"},
    "built:ignores-filler": {"helps": "no", "holds": "yes", "uses": "no"},
    "built:untrained": {"helps": "undecided", "holds": "no", "uses": "undecided"},
}
"""The verdicts that follow from how each was built. One that only guesses is undecided."""


def built_notice(model: str) -> str:
    """Return the sentence that keeps a built model from passing for a real one, or nothing."""
    if model not in BUILT_MODELS:
        return ""
    return (
        f"This is no real language model, but a tiny one built to test the verdicts: it was "
        f"{BUILT_MODELS[model]}. {TASK}"
    )
