"""Whether a generation gives the gold answer, by math-verify."""

import re
import threading
from importlib.util import find_spec

from sinklens.errors import SinklensError
from sinklens.prompts.answers import final_result, last_box


def check_grader() -> None:
    if find_spec("math_verify") is None:
        raise SinklensError("Grading answers needs math-verify: pip install math-verify.")


def is_correct(generation: str, answer: str) -> bool:
    """The generation's answer is its last box, or follows `####`, or is its last expression.

    An answer in words is compared as text, whatever its case.
    """
    from math_verify import parse, verify

    # Its time limit is an alarm signal, which only the main thread can set.
    limit = 5 if threading.current_thread() is threading.main_thread() else None
    gold, given = final_result(answer), last_box(generation)
    if given is None and "####" in generation:
        given = generation.rpartition("####")[2].strip().partition("\n")[0]
    if (words := _words(gold)) is not None:
        # As algebra, "listen" would equal "silent".
        ending = re.findall(r"\w+", generation.casefold())[-len(words) :]
        return words == (ending if given is None else _words(given))
    if given is not None and given.strip() == gold:
        return True
    # Bare LaTeX parses to nothing.
    expected = parse(f"${gold.strip('$')}$", parsing_timeout=limit)
    found = parse(generation if given is None else f"\\boxed{{{given}}}", parsing_timeout=limit)
    return bool(verify(expected, found, timeout_seconds=limit))


def _words(answer: str) -> list[str] | None:
    """The words of an answer that has nothing else."""
    words = re.sub(r"^\\text\{(.*)\}$", r"\1", answer.strip()).rstrip(".").casefold().split()
    return words if words and all(word.isalpha() for word in words) else None
