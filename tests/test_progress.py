"""The progress bar, on a clock that the test moves."""

import re
from types import SimpleNamespace

import pytest

from sinklens import progress
from sinklens.progress import showing, steps


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.seconds)
    return clock


def test_a_log_gets_a_line_a_minute_whose_estimate_leaves_out_the_start(clock, capsys):
    with showing("work", 100, wanted=True):
        clock.seconds += 600  # loading
        for _ in steps(range(100)):
            clock.seconds += 6
    log = capsys.readouterr().err
    assert "\r" not in log and len(log.splitlines()) == 10
    assert log.splitlines()[0] == "work: 1/100 prompts, 1% of all"
    assert log.splitlines()[5] == "work: 51/100 prompts, 51% of all, about 04:54 left"


def test_the_count_never_goes_back_nor_ends_before_the_work(clock, capsys):
    with showing("task", 8, wanted=True):
        for _ in steps(range(2)):
            with showing("a call within it", 4, wanted=True):
                for _ in range(2):
                    for _ in steps(range(4)):
                        clock.seconds += 60
    lines = re.findall(r"(.+): (\d+)/(\d+) prompts, (\d+)%", capsys.readouterr().err)
    names, counts, totals, shares = zip(*lines, strict=True)
    assert set(names) == {"task"} and set(totals) == {"8"}
    assert "".join(counts) == "1234444456777777" and shares[-1] == "99"
