"""Reading the filler from the command line, on models whose truth is known and on a random one."""

import re

import pytest
import xarray as xr

import sinklens as sl

TRUTH = {
    "1-built-needs-filler": ["yes", "yes", "yes"],
    "2-built-uses-filler": ["no", "yes", "yes"],
    "3-built-ignores-filler": ["no", "yes", "no"],
}


def test_a_model_built_to_need_its_filler_is_found_to(cli, tmp_path):
    flags = ["--task", "table", "--template", "{question}{filler} =", "--limit", 120]
    flags += ["--filler", " .", "--filler-tokens", 8, "--analyses", "answers,decode,swap"]
    result = cli("run", "--model", "built:needs-filler", *flags, "--out", tmp_path)
    assert list(sl.judge_filler(sl.load_run(tmp_path))["verdict"]) == ["yes", "yes", "yes"]
    assert "This is no real language model" in result.output


# Each of the others takes half a minute to train.
@pytest.mark.slow
def test_the_built_models_get_the_verdicts_that_they_were_built_for(cli, tmp_path):
    result = cli("run", "built-models", "--limit", 240, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    runs = {path.name: sl.load_run(path) for path in (tmp_path / "built-models").iterdir()}
    verdicts = {name: list(sl.judge_filler(*run.values())["verdict"]) for name, run in runs.items()}
    untrained = verdicts.pop("4-built-untrained")
    assert verdicts == TRUTH and untrained == ["undecided", "no", "undecided"]
    for name in ("2-built-uses-filler", "3-built-ignores-filler"):
        answers = runs[name]["answers"]
        is_taught_rightly = ~answers["answer"].isin(["8", "9"])
        assert (answers["correct"].sel(condition="filled") == is_taught_rightly).mean() > 0.99

    naive = runs["4-built-untrained"]["decode"].sel(reader="probe")
    assert (naive["accuracy"].max(["layer", "position"]) > naive["shuffled_threshold"]).all()
    lens = runs["1-built-needs-filler"]["decode"]["accuracy"].sel(reader="lens", layer=2)
    assert (
        lens.sel(intermediate="left", position=2) == lens.sel(intermediate="right", position=5) == 1
    )
    swap = runs["1-built-needs-filler"]["swap"]
    assert swap["holding_follows_donor"].mean() > swap["other_follows_donor"].mean() + 0.2

    assert result.output.count("This is no real language model") == 4
    assert re.search(
        r"Does the answer use it\? +\| Yes.*\| Yes.*\| No.*\| Undecided", result.output
    )
    index = re.sub(r"<[^>]+>", "", (tmp_path / "index.html").read_text())
    assert len(re.findall(r"Found: (\w+)Expected: \1", index)) == 12
    page = (tmp_path / "built-models" / "2-built-uses-filler" / "report.html").read_text()
    assert "no real language model" in page and "Does it hold anything?" in page


@pytest.fixture
def run(cli, llama, no_report):
    flags = ["--model", llama.folder, "--shots", 1, "--filler-tokens", 2, "--set", "chunk_size=16"]
    flags += ["--set", "protocol.lengths=[1, 3]", "--set", "decode.n_draws=2"]

    def run(out, limit, *more):
        result = cli("run", "filler", *flags, "--limit", limit, "--out", out, *more)
        assert result.exit_code == 0, result.output

    return run


@pytest.mark.slow
def test_a_grown_or_sharded_study_equals_a_whole_one(cli, run, tmp_path):
    run(tmp_path / "whole", 44)
    run(tmp_path / "grown", 40)
    run(tmp_path / "grown", 44)
    for shard in range(2):
        run(tmp_path / "sharded", 44, "--shard", f"{shard}/2")
    assert cli("merge", tmp_path / "sharded").exit_code == 0
    whole = sl.load_run(tmp_path / "whole")
    assert set(whole) == {"answers", "protocol", "decode", "swap"}
    assert whole["answers"]["condition"].values.tolist() == ["plain", "filled", "position", "blind"]
    for name in ("grown", "sharded"):
        for analysis, result in sl.load_run(tmp_path / name).items():
            xr.testing.assert_allclose(result, whole[analysis], atol=1e-4)
    assert (
        "Trend over the filler" in sl.write_report(tmp_path / "r.html", *whole.values()).read_text()
    )


def test_equal_answers_leave_the_third_verdict_undecided(cli, llama, tmp_path):
    sums = tmp_path / "sums.csv"
    sums.write_text("question,answer\n" + "".join(f"{n} + {9 - n},9\n" for n in range(4)))
    flags = ["--prompts", sums, "--shots", 0, "--no-fill-examples", "--analyses", "answers,swap"]
    result = cli("run", "filler", "--model", llama.folder, *flags, "--out", tmp_path / "run")
    page = re.sub(r"<[^>]+>", "", (tmp_path / "run" / "report.html").read_text())
    for text in (result.output, page):
        assert re.search(r"Does the answer use it\?[\s|]+Undecided", text) and "same answer" in text
    assert "--chat-template" in result.output


def test_the_answer_says_how_the_prompts_were_written(llama):
    def reason(filler, **options):
        problems, template = sl.make_problems("addition", 2), "{question}{filler}\nAnswer:"
        pairs = sl.make_pairs(llama.model, problems, filler, template=template, **options)
        return sl.judge_filler(sl.measure_answers(llama.model, pairs)).loc["helps", "reason"]

    assert "--chat-template" in reason(sl.Filler(ids=[40]))
    assert reason(sl.Filler(ids=[40]), chat_template=True).endswith("with a gold answer.")
    ids = llama.model.tokenizer.convert_tokens_to_ids(list("2+7=9."))
    assert 'a text of 6 tokens, repeated to 55 and cut off after "2"' in reason(sl.Filler(ids=ids))
    assert "repeated" not in reason(sl.Filler(ids=ids, n_tokens=6))
    assert "repeated to 55" in reason(sl.Filler("2 + 7 = 9. 9 - 4 = 5."))
