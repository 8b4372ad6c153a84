"""One progress bar for a whole call or command, however deeply its loops are nested."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from time import monotonic
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
# Loading takes time that fills none of the bar, and the costs of tasks are rough, so the first
# part of the work says little about the rest.
_SHARE_BEFORE_ESTIMATE = 0.1
_SECONDS_BETWEEN_LINES = 60


class _Bar:
    """The share of the work that is done. A terminal gets a bar, and a log a line now and then."""

    def __init__(self, name: str) -> None:
        self.n, self.desc = 0.0, name
        self.first_step: tuple[float, float] | None = None
        """When the first part of the work was done, and its share."""
        self.last_line = monotonic()
        # With `disable=None`, tqdm draws only in a terminal or a notebook.
        self.drawn = tqdm(
            total=100,
            desc=name,
            bar_format="{desc} |{bar}| {n}%{postfix}",
            leave=False,
            disable=None,
            miniters=0,
            mininterval=0.5,
        )

    @property
    def percent(self) -> int:
        """It stops at 99, since results are still to be stored until the bar closes."""
        return min(int(100 * self.n), 99)

    def time_left(self) -> str:
        """Estimate it from the pace since the first step, or say nothing if that cannot tell."""
        start, share_then = self.first_step or (0.0, self.n)
        if self.n - share_then < _SHARE_BEFORE_ESTIMATE or self.percent == 99:
            return ""
        seconds = (monotonic() - start) * (1 - self.n) / (self.n - share_then)
        return f"about {tqdm.format_interval(seconds)} left"

    def update(self, step: float) -> None:
        self.n += step
        if self.n and not self.first_step:
            self.first_step = monotonic(), self.n
        if not self.drawn.disable:
            self.drawn.desc = self.desc
            self.drawn.set_postfix_str(self.time_left(), refresh=False)
            self.drawn.update(self.percent - self.drawn.n)
        elif monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
            self.last_line = monotonic()
            parts = (self.desc, f"{self.percent}% of all", self.time_left())
            print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def refresh(self) -> None:
        self.drawn.refresh()


@dataclass(frozen=True)
class _Span:
    """The part of the bar, from 0 to 1, that the running loop fills."""

    bar: Any
    low: float
    high: float
    job: tuple[str, int, float, float]
    """What is being done, to how many prompts, and the part of the bar that this takes."""

    def finish(self) -> None:
        name, n_prompts, low, high = self.job
        # A second loop within one span starts at its beginning again, and the bar waits for it.
        reached = max(self.high, self.bar.n)
        share = min((reached - low) / (high - low), 1) if high > low else 0
        # The last prompt is done only when the job ends.
        done = min(int(n_prompts * share + 1e-6), n_prompts - 1)
        self.bar.desc = f"{name}: {done}/{n_prompts} prompts" if n_prompts else name
        self.bar.update(reached - self.bar.n)


_span: ContextVar[_Span | None] = ContextVar("span", default=None)


@contextmanager
def showing(name: str, n_prompts: int, wanted: bool) -> Iterator[None]:
    """Name the work that follows, and if `wanted` open a bar for it, unless one is open."""
    outer = _span.get()
    # A job that counts prompts goes on counting through the calls that it makes for some of them.
    if not wanted or (outer and outer.job[1]):
        yield
    elif outer:
        token = _span.set(span := replace(outer, job=(name, n_prompts, outer.low, outer.high)))
        try:
            replace(span, high=span.low).finish()
            span.bar.refresh()
            yield
        finally:
            _span.reset(token)
    else:
        bar = _Bar(name)
        token = _span.set(_Span(bar, 0.0, 1.0, (name, n_prompts, 0.0, 1.0)))
        try:
            yield
        finally:
            _span.reset(token)
            bar.drawn.close()


def steps(items: Iterable[T], costs: Sequence[int | float] | None = None) -> Iterator[T]:
    """Loop over `items`, each of which fills its share of the bar's current span."""
    outer = _span.get()
    if outer is None:
        yield from items
        return
    items = list(items)
    edges = list(accumulate(costs or [1] * len(items), initial=0.0))
    scale = (outer.high - outer.low) / (edges[-1] or 1)
    for item, (low, high) in zip(items, pairwise(edges), strict=True):
        span = replace(outer, low=outer.low + low * scale, high=min(outer.low + high * scale, 1.0))
        _span.set(span)
        yield item
        span.finish()
        _span.set(outer)


@contextmanager
def stages(*costs: float) -> Iterator[Callable[[], object]]:
    """Share the bar's current span among stages, and give a function that ends the current one."""
    remaining = steps(range(len(costs)), costs)
    next(remaining)
    yield partial(next, remaining, None)
    for _ in remaining:
        pass


class _Relay:
    """Stands in for a bar in a worker process, and leaves its state where the parent reads it."""

    def __init__(self, shared: MutableMapping[str, tuple[float, str]], key: str) -> None:
        self.shared, self.key, self.n, self.desc = shared, key, 0.0, key

    def update(self, step: float) -> None:
        self.n += step
        self.refresh()

    def refresh(self) -> None:
        self.shared[self.key] = self.n, self.desc


def relay(shared: MutableMapping[str, tuple[float, str]], key: str) -> None:
    """From now on, put this process's progress in `shared`, for `show_relayed` in its parent."""
    _span.set(_Span(_Relay(shared, key), 0.0, 1.0, (key, 0, 0.0, 1.0)))


def show_relayed(states: Mapping[str, tuple[float, str]], costs: Mapping[str, float]) -> None:
    if span := _span.get():
        done = sum(share * costs[key] for key, (share, _) in states.items())
        running = [f"{key} {doing}" for key, (share, doing) in states.items() if share < 1 - 1e-9]
        span.bar.desc = "; ".join(running)
        span.bar.update(max(min(done / (sum(costs.values()) or 1), 1) - span.bar.n, 0))
