"""Before a long run, a study tries a few prompts, and a dry run estimates its time."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from sinklens.analyses.answers import score_gold
from sinklens.study import timing, trying

ADDITIONS = ["--analyses", "answers", "--task", "addition", "--shots", 1, "--filler-tokens", 2]
ADDITIONS += ["--template", "Q: {question}{filler}\nA:", "--set", "chunk_size=8"]


@pytest.fixture
def run(cli, llama, tmp_path, no_report):
    def call(*flags):
        result = cli("run", *flags, "--model", llama.folder, "--out", tmp_path / "run")
        assert result.exit_code == 0, result.output
        return result.output

    return call


@pytest.fixture
def trial(monkeypatch):
    """Spies on the trial, which is right only in the conditions in `trial.right`."""

    def scripted(model, pairs, conditions):
        return [
            {name: replace(score, is_given=name in spy.right) for name, score in scores.items()}
            for scores in score_gold(model, pairs, conditions)
        ]

    spy = Mock(side_effect=scripted, right=())
    monkeypatch.setattr(trying, "score_gold", spy)
    return spy


@pytest.fixture
def only_the_trial(monkeypatch):
    monkeypatch.setattr("sinklens.study.running.compute_chunks", Mock())
    monkeypatch.setattr(
        "sinklens.study.running.finish", lambda *_, **__: Mock(report=None, failures={})
    )


def test_a_floor_is_said_once_and_not_stored(run, tmp_path):
    said = run(*ADDITIONS, "--limit", 9)
    assert said.count("got 0 of 8 trial prompts right") == 1
    assert "an easier --task" in said and "Ctrl-C loses nothing" in said
    stored = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert stored and not any(b"trial prompts" in content for content in stored)
    assert "trial prompts" not in run(*ADDITIONS, "--limit", 9)


def test_a_ceiling_is_said_and_a_gain_is_not(run, trial, only_the_trial):
    trial.right = ("plain", "filled")
    assert "8 of 8 trial prompts right without the filler" in run(*ADDITIONS, "--limit", 16)
    assert [pair.index for pair in trial.call_args.args[1]] == list(range(0, 16, 2))
    trial.right = ("filled",)
    assert "trial prompts" not in run(*ADDITIONS, "--limit", 16)


def test_only_the_first_shard_tries(run, trial, only_the_trial):
    run(*ADDITIONS, "--limit", 16, "--shard", "1/2")
    assert not trial.called
    assert "trial prompts" in run(*ADDITIONS, "--limit", 16, "--shard", "0/2")


def test_a_trial_that_fails_stops_nothing(run, trial):
    trial.side_effect = RuntimeError
    assert "trial prompts" not in run(*ADDITIONS, "--limit", 2)
    assert trial.called


def test_reasoning_is_tried_whole(run, trial, only_the_trial):
    said = run("reasoning", "--limit", 2, "--shots", 1)
    assert "0 of 2 trial prompts right, with the reasoning or without" in said
    for pair in trial.call_args.args[1]:
        assert pair.tokenizer.decode(pair.fillers["filled"]).strip() == pair.prompt.reasoning


def test_reasoning_that_is_yet_to_be_written_has_no_floor(run, trial, only_the_trial, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is 2 + 3?,5\nWhat is 4 + 4?,8\n")
    flags = ["reasoning", "--prompts", tmp_path / "sums.csv", "--shots", 0]
    flags += ["--analyses", "reasoning", "--set", "reasoning.max_new_tokens=4"]
    assert "trial prompts" not in run(*flags)
    assert list(trial.call_args.args[2]) == ["plain"]
    trial.right = ("plain",)
    assert "Try harder prompts" in run(*flags)


def test_the_time_is_of_the_work_that_is_left(run, monkeypatch):
    monkeypatch.setattr(timing, "multiplications_per_second", lambda _: 1.0)
    monkeypatch.setattr("sinklens.study.preview.roughly", lambda seconds: f"<{seconds}>")

    def estimate():
        said = run(*ADDITIONS, "--limit", 16, "--dry-run")
        return float(said.split("Expected time: <")[1].split(">")[0])

    whole = estimate()
    run(*ADDITIONS, "--limit", 16, "--shard", "1/2")
    assert estimate() == pytest.approx(whole / 2) and whole > 0


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (3, "under a minute"),
        (50, "about 1 minute"),
        (134, "about 2 minutes"),
        (1100, "about 20 minutes"),
        (3400, "about 1 hour"),
        (3 * 86_400, "about 3 days"),
        (320 * 86_400, "about 300 days"),
    ],
)
def test_times_are_round(seconds, words):
    assert timing.roughly(seconds) == words
