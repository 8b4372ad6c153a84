"""Seeded problems whose intermediates are known, for reading what a filler computes.

Every intermediate is one digit, so that it has a token of its own under any tokenizer. Problems
come in matched twos, which differ in one intermediate and in the answer.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from operator import add, mul, sub

from sinklens.errors import SinklensError, check_choice
from sinklens.prompts.prompt import Prompt

N_PROBLEMS = 200
_MOST_PROBLEMS = 100_000
_MOST_EXAMPLES = 32
_MOST_REPEATS = 2000

Twins = tuple[Prompt, Prompt]
_Step = tuple[str, int]
"""An operation's sign, and the number that it is applied with."""
_OPERATIONS = {"+": add, "-": sub, "*": mul}

_TABLE = [
    "3751408901",
    "4640606603",
    "4219458699",
    "3403571597",
    "2851776216",
    "1680881931",
    "2453688479",
    "1942503594",
    "2075932268",
    "3073528727",
]
_FACTS = {
    1: ["horns on a unicorn", "wheels on a unicycle", "moons of the Earth", "noses on a face"],
    2: ["wheels on a bicycle", "wings on a bird", "people in a duet", "eyes on a face"],
    3: ["sides of a triangle", "wheels on a tricycle", "legs on a tripod", "feet in a yard"],
    4: ["legs on a dog", "seasons in a year", "sides of a square", "suits in a deck of cards"],
    5: ["sides of a pentagon", "toes on a foot", "Olympic rings", "cents in a nickel"],
    6: ["legs on an insect", "sides of a hexagon", "faces of a cube", "strings on a guitar"],
    7: ["days in a week", "colours in a rainbow", "sides of a heptagon", "deadly sins"],
    8: ["legs on a spider", "arms on an octopus", "bits in a byte", "sides of an octagon"],
    9: ["sides of a nonagon", "innings in a baseball game", "Greek Muses", "cells in tic-tac-toe"],
}


def make_problems(
    task: str, n_problems: int = N_PROBLEMS, *, difficulty: int = 2, seed: int = 0
) -> list[Prompt]:
    """Generate distinct problems, each with its answer, its intermediates and its reasoning.

    Asking for more problems leaves the first ones as they are.

    Args:
        task: "addition" of two numbers, column by column; chained "arithmetic"; variables bound by
            "equations"; "facts" that are recalled and added; or the "table" that the built models
            are trained on.
        n_problems: How many to give.
        difficulty: The number of intermediates: digits, steps, bound variables or facts.
        seed: Another seed gives other problems.
    """
    return _draw(task, n_problems, difficulty, seed)


def _draw(
    task: str, n_problems: int, difficulty: int, seed: int, n_reserved: int = 0
) -> list[Prompt]:
    """Return `n_reserved` problems and then those asked for. Messages count only the latter."""
    check_choice("task", task, TASKS)
    levels = TASKS[task].difficulties
    if not isinstance(difficulty, Integral) or difficulty not in levels:
        raise SinklensError(
            f"The task {task} has a difficulty from {levels[0]} to {levels[-1]}; got "
            f"{difficulty!r}."
        )
    if not isinstance(n_problems, Integral) or not 0 < n_problems <= _MOST_PROBLEMS:
        raise SinklensError(f"Ask for 1 to {_MOST_PROBLEMS:,} problems; got {n_problems!r}.")
    problems = list(islice(_distinct_problems(task, difficulty, seed), n_reserved + n_problems))
    if (n_found := len(problems) - n_reserved) < n_problems:
        raise SinklensError(
            f"The task {task} runs out after {n_found:,} problems at difficulty "
            f"{difficulty}. Ask for fewer, or raise the difficulty."
        )
    return problems


def examples_and_problems(
    task: str, n_problems: int, difficulty: int, seed: int
) -> tuple[list[Prompt], list[Prompt]]:
    """Return examples, and problems that are the same however many of those are shown."""
    n_reserved = 2 * _MOST_EXAMPLES
    problems = _draw(task, n_problems, difficulty, seed, n_reserved)
    return problems[:n_reserved:2], problems[n_reserved:]


def _distinct_problems(task: str, difficulty: int, seed: int) -> Iterator[Prompt]:
    draws, seen, n_repeats = random.Random(int(seed)), set[str](), 0
    source = f"generated {task} problems of difficulty {difficulty}"
    source += f" (seed {seed})" if seed else ""
    while n_repeats < _MOST_REPEATS:
        twins = TASKS[task].draw(draws, difficulty)
        if twins[0].answer == twins[1].answer or any(twin.question in seen for twin in twins):
            n_repeats += 1
            continue
        group, n_repeats = f"{task} {seed}.{len(seen) // 2}", 0
        seen.update(twin.question for twin in twins)
        yield from (replace(twin, group=group, source=source) for twin in twins)


def _problem(
    question: str, answer: int, intermediates: Mapping[str, int], steps: Sequence[str]
) -> Prompt:
    values = {name: str(value) for name, value in intermediates.items()}
    reasoning = " ".join(f"{step}." for step in steps)
    return Prompt(question, str(answer), intermediates=values, reasoning=reasoning)


def _worked(start: int, chain: Sequence[tuple[_Step, int]]) -> list[str]:
    """Write each step of a chain as an equation."""
    values = [start, *(value for _, value in chain)]
    return [
        f"{before} {sign} {operand} = {after}"
        for before, ((sign, operand), after) in zip(values, chain, strict=False)
    ]


def _sum(terms: Sequence[int]) -> str:
    return f"{' + '.join(map(str, terms))} = {sum(terms)}"


def _addition(draws: random.Random, n_digits: int) -> Twins:
    """The intermediates are the last digit of each column's sum, before any carry."""

    def column(place: int) -> tuple[int, int]:
        least = 1 if place == n_digits - 1 else 0
        return draws.randint(least, 9), draws.randint(least, 9)

    def problem(columns: list[tuple[int, int]]) -> Prompt:
        first, second = (
            sum(digits[row] * 10**place for place, digits in enumerate(columns)) for row in (0, 1)
        )
        sums = {f"column_{10**place}": sum(digits) % 10 for place, digits in enumerate(columns)}
        terms = [[digit * 10**place for digit in digits] for place, digits in enumerate(columns)]
        steps = [*map(_sum, terms), _sum(list(map(sum, terms)))]
        return _problem(f"What is {first} + {second}?", first + second, sums, steps)

    columns = [column(place) for place in range(n_digits)]
    changed, place = columns.copy(), draws.randrange(n_digits)
    while sum(changed[place]) % 10 == sum(columns[place]) % 10:
        changed[place] = column(place)
    return problem(columns), problem(changed)


def _step_from(draws: random.Random, value: int) -> tuple[_Step, int]:
    """Draw a step that leads from this value to another digit, and return it with that digit."""
    while True:
        sign, operand = draws.choice(list(_OPERATIONS)), draws.randint(1, 9)
        result = _OPERATIONS[sign](value, operand)
        if result in range(10) and result != value:
            return (sign, operand), result


def _chains(draws: random.Random, n_steps: int) -> tuple[int, list[list[tuple[_Step, int]]]]:
    """Return a first number, and two chains from it that differ in their last intermediate.

    A change in an earlier one would change all that follow. Each chain ends in the answer's step.
    """
    start = value = draws.randint(1, 9)
    shared = []
    for _ in range(n_steps - 1):
        shared.append(_step_from(draws, value))
        value = shared[-1][1]
    last_steps = [_step_from(draws, value) for _ in range(2)]
    added = draws.randint(1, 9)
    return start, [[*shared, last, (("+", added), last[1] + added)] for last in last_steps]


def _arithmetic(draws: random.Random, n_steps: int) -> Twins:
    start, chains = _chains(draws, n_steps)

    def problem(chain: list[tuple[_Step, int]]) -> Prompt:
        steps = ")".join(f" {sign} {operand}" for (sign, operand), _ in chain)
        values = {f"step_{number}": value for number, (_, value) in enumerate(chain[:-1], 1)}
        question = f"What is {'(' * n_steps}{start}{steps}?"
        return _problem(question, chain[-1][1], values, _worked(start, chain))

    return problem(chains[0]), problem(chains[1])


def _equations(draws: random.Random, n_bound: int) -> Twins:
    start, chains = _chains(draws, n_bound)
    names = draws.sample("bcdfghjkmnpqrstuvwyz", n_bound + 1)

    def problem(chain: list[tuple[_Step, int]]) -> Prompt:
        terms = [
            f"{name} {sign} {operand}"
            for name, ((sign, operand), _) in zip(names, chain, strict=True)
        ]
        sides = [str(start), *terms[:-1]]
        equations = ", ".join(f"{name} = {side}" for name, side in zip(names, sides, strict=True))
        values = {f"variable_{number}": value for number, (_, value) in enumerate(chain[:-1], 2)}
        sought = [*names[1:], terms[-1]]
        steps = [
            f"{name} = {step}" for name, step in zip(sought, _worked(start, chain), strict=True)
        ]
        return _problem(f"Let {equations}. What is {terms[-1]}?", chain[-1][1], values, steps)

    return problem(chains[0]), problem(chains[1])


def _facts(draws: random.Random, n_facts: int) -> Twins:
    def fact() -> tuple[int, str]:
        value = draws.choice(list(_FACTS))
        return value, draws.choice(_FACTS[value])

    def problem(facts: list[tuple[int, str]]) -> Prompt:
        asked = " plus ".join(f"the number of {things}" for _, things in facts)
        values = {f"fact_{number}": value for number, (value, _) in enumerate(facts, 1)}
        steps = [f"The number of {things} is {value}" for value, things in facts]
        steps.append(_sum(list(values.values())))
        return _problem(f"What is {asked}?", sum(values.values()), values, steps)

    facts = [fact() for _ in range(n_facts)]
    changed = facts.copy()
    changed[draws.randrange(n_facts)] = fact()
    return problem(facts), problem(changed)


def table_entry(left: int, right: int) -> int:
    """Look two digits up in a fixed table, in which each digit stands ten times at random."""
    return int(_TABLE[left][right])


def _table(draws: random.Random, _: int) -> Twins:
    """Of four digits, each two are added modulo 10, and the answer is the table's for the sums."""

    def problem(digits: list[int]) -> Prompt:
        sums = {"left": sum(digits[:2]) % 10, "right": sum(digits[2:]) % 10}
        answer = table_entry(**sums)
        steps = [f"The {side} sum ends in {value}" for side, value in sums.items()]
        return _problem(" ".join(map(str, digits)), answer, sums, [*steps, f"That gives {answer}"])

    digits = [draws.randrange(10) for _ in range(4)]
    changed = digits.copy()
    changed[draws.randrange(4)] = draws.randrange(10)
    return problem(digits), problem(changed)


@dataclass(frozen=True)
class _Task:
    draw: Callable[[random.Random, int], Twins]
    difficulties: range


TASKS = {
    "addition": _Task(_addition, range(2, 9)),
    "arithmetic": _Task(_arithmetic, range(1, 9)),
    "equations": _Task(_equations, range(1, 9)),
    "facts": _Task(_facts, range(2, 9)),
    "table": _Task(_table, range(2, 3)),
}
