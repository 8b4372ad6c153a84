"""Whether a generation gives the gold answer."""

from itertools import accumulate


def final_result(answer: str) -> str:
    """What follows GSM8K's `####`, or else the last box's content, or else the whole text."""
    if "####" in answer:
        return answer.rpartition("####")[2].strip()
    _, found, rest = answer.rpartition("\\boxed{")
    depths = accumulate(({"{": 1, "}": -1}.get(character, 0) for character in rest), initial=1)
    end = next((place for place, depth in enumerate(depths) if depth == 0), None)
    return ((rest[: end - 1] if found and end else None) or answer).strip()
