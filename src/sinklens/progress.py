"""One progress bar for a whole call or command, however deeply its loops are nested."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
_FORMAT = "{desc} |{bar}| {percentage:3.0f}%, {remaining} left"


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
        done = int(n_prompts * (self.high - low) / (high - low) + 1e-6) if high > low else n_prompts
        self.bar.desc = f"{name}: {done}/{n_prompts} prompts" if n_prompts else name
        self.bar.update(max(self.high - self.bar.n, 0))


_span: ContextVar[_Span | None] = ContextVar("span", default=None)


@contextmanager
def showing(name: str, n_prompts: int, wanted: bool) -> Iterator[None]:
    """Name the work that follows, and if `wanted` open a bar for it, unless one is open."""
    outer = _span.get()
    if not wanted:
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
        # The time left is taken from the whole run so far, as tasks differ in their pace.
        with tqdm(
            total=1,
            desc=name,
            bar_format=_FORMAT,
            smoothing=0,
            leave=False,
            miniters=0,
            mininterval=0.5,
        ) as bar:
            token = _span.set(_Span(bar, 0.0, 1.0, (name, n_prompts, 0.0, 1.0)))
            try:
                yield
            finally:
                _span.reset(token)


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
