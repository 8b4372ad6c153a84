"""Windows, their loss under masks and edits, and the audit, against plain transformers."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from huggingface_hub import hf_hub_download

import sinklens as sl
from sinklens.analyses.audit.ablations import ablate
from sinklens.analyses.audit.analysis import AUDIT
from sinklens.analyses.audit.survey import survey_sinks
from sinklens.engine import layers, sizing
from sinklens.results.findings.audit import findings
from sinklens.results.sink_audit import (
    has_sink,
    main_sink,
    massive_layer,
    peaks_by_layer,
    sink_shares,
    undone,
)
from tests.oracles import masked_logits, transformers_run
from tests.tiny import save_with_sink

N_TOKENS = 64
QUERY, KEY = torch.arange(N_TOKENS)[:, None], torch.arange(N_TOKENS)


def loss_of(reference, window, hidden=None):
    ids = window.plain_ids
    return float(F.cross_entropy(masked_logits(reference, ids, hidden)[:-1], torch.tensor(ids[1:])))


def found(survey):
    return {finding.key: finding for finding in findings({"audit": survey})}


def visible_text(page):
    return re.sub(r"(?s)<(script|style)\b.*?</\1>|<[^>]+>", " ", page.read_text())


@pytest.mark.parametrize("bos", [True, False])
def test_windows_are_cut_at_multiples_of_their_length(llama, bos):
    ids = llama.model.tokenizer.encode(sl.read_text(), add_special_tokens=False)
    windows = sl.make_windows(llama.model, n_tokens=50, bos=bos)
    assert len(windows) == len(ids) // 50
    assert windows[3].plain_ids == ([0, *ids[150:199]] if bos else ids[150:200])


@pytest.mark.parametrize(
    ("text", "n_tokens", "message"),
    [(" \n", 8, "is empty"), ("Too short.", 64, "do not fill"), (None, 513, "context of 512")],
)
def test_a_bad_text_or_window_is_refused(llama, text, n_tokens, message):
    with pytest.raises(sl.SinklensError, match=message):
        sl.make_windows(llama.model, text, n_tokens)


def test_a_text_reads_alike_from_a_file_and_from_a_column(tmp_path):
    (tmp_path / "a.md").write_bytes("\ufeffCafé one.\r\n\r\nTwo, three.".encode("utf-16"))
    (tmp_path / "b.csv").write_text('id,text\n1,Café one.\n2,"Two, three."\n', "utf-8")
    (tmp_path / "c.jsonl").write_text('{"story": "Caf\\u00e9 one."}\n{"story": "Two, three."}\n')
    texts = [sl.read_text(tmp_path / name) for name in ("a.md", "b.csv")]
    assert texts == 2 * [sl.read_text(tmp_path / "c.jsonl", column="story")]
    with pytest.raises(sl.SinklensError, match="column"):
        sl.read_text(tmp_path / "c.jsonl")


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama", "qwen2"])
def test_each_loss_equals_transformers_under_the_same_mask(tiny_of, monkeypatch, family, backend):
    monkeypatch.setattr(sizing, "_TOKENS", 16)
    monkeypatch.setattr(layers, "_LOGITS_FOR_LOSS", 5 * 520)
    tiny = tiny_of(family)
    model = sl.load_model(tiny.folder, backend=backend)
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=2)
    masks = {
        sl.hide_keys([0, 5]): ((KEY == 0) | (KEY == 5)) & (KEY < QUERY),
        sl.hide_keys(0, after=32): (KEY == 0) & (QUERY >= 32),
        sl.keep_window(8): KEY <= QUERY - 8,
        sl.keep_window(8, first=4): (KEY <= QUERY - 8) & (KEY >= 4),
    }
    loss = sl.measure_loss(model, windows, list(masks))["loss"]
    assert loss["condition"].values.tolist() == ["plain", *(each.name for each in masks)]
    expected = [
        [loss_of(tiny.reference, x, mask) for mask in (None, *masks.values())] for x in windows
    ]
    np.testing.assert_allclose(loss, expected, atol=2e-4)


def test_with_a_filler_the_loss_is_of_the_tokens_after_it(llama):
    pair = llama.pairs[0]
    loss = sl.measure_loss(llama.model, [pair])["loss"].sel(condition="filled")
    logits = masked_logits(llama.reference, pair.filled_ids)[-len(pair.question) - 1 : -1]
    assert float(loss[0]) == pytest.approx(
        float(F.cross_entropy(logits, torch.tensor(pair.question)))
    )


@pytest.mark.parametrize(
    "measure",
    [
        sl.measure_attention,
        sl.measure_displacement,
        sl.measure_sinks,
        sl.measure_mlp,
        sl.measure_lens,
        sl.measure_outputs,
        sl.measure_loss,
    ],
)
def test_any_analysis_takes_windows_and_masks_and_says_nothing_of_filler(llama, tmp_path, measure):
    windows = sl.make_windows(llama.model, n_tokens=24, limit=2)
    result = measure(llama.model, windows, controls=[sl.hide_keys([0], name="no_first")])
    text = visible_text(sl.write_report(tmp_path / "report.html", result))
    assert "no_first" in text and "in windows of 24 tokens (2 windows)" in text
    assert re.findall(r".{20}\bfille[rd].{20}", text, re.DOTALL | re.IGNORECASE) == []


def test_the_sink_rate_is_of_the_same_tokens_in_every_condition(llama):
    pairs = sl.make_pairs(llama.model, [x.prompt for x in llama.pairs], sl.Filler(" /", 70))
    scores = sl.measure_sinks(llama.model, pairs)["sink_score"].sel(condition="filled")
    for pair in pairs:
        patterns = transformers_run(llama.reference, pair.filled_ids).patterns
        expected = patterns[:, :, pair.filler_span[1] :, 0][..., :64].mean(-1)
        np.testing.assert_allclose(scores.sel(prompt=pair.index), expected, atol=1e-5)


@pytest.fixture(scope="module")
def with_sink(tmp_path_factory):
    """A tiny Llama whose first layer's queries all seek a key that only the BOS has."""
    folder = tmp_path_factory.mktemp("with_sink")
    reference = save_with_sink(folder)
    return SimpleNamespace(folder=folder, reference=reference, model=sl.load_model(folder))


@pytest.fixture
def audit(cli, with_sink):
    def run(out, *flags, model=with_sink.folder):
        words = ["--model", model, "--window-tokens", N_TOKENS, "--out", out]
        result = cli("run", "audit", *words, *flags)
        assert result.exit_code == 0, result.output
        return " ".join(result.output.split())

    return run


def test_the_audit_equals_transformers_and_answers_four_questions(audit, with_sink, tmp_path):
    said = audit(tmp_path, "--limit", 3)
    run, page = sl.load_run(tmp_path), visible_text(tmp_path / "report.html")
    for question in ("Where are", "What makes", "What breaks", "What must be kept"):
        assert question in said and question in page
    assert "fille" not in (said + page).lower()

    window = sl.make_windows(with_sink.model, n_tokens=N_TOKENS)[1]
    survey, loss = run["audit"].sel(prompt=1), run["sink_ablations"]["loss"].sel(prompt=1)
    patterns = transformers_run(with_sink.reference, window.plain_ids).patterns
    scores = (patterns.tril(-1).sum(-2) / (N_TOKENS - 1 - KEY))[..., :-32]
    np.testing.assert_allclose(survey["sink_score"], scores.amax(-1), atol=1e-5)

    gu_rate = (patterns[..., 0].mean(-1) > 0.3).float().mean(-1)
    assert gu_rate[0] == 1 and "with the BOS" in said
    np.testing.assert_allclose(survey["gu_sink_rate"], gu_rate)

    sink = int(run["audit"]["token_sink_rate"].mean("prompt").argmax("token"))
    blocks = with_sink.reference.model.layers
    with ExitStack() as stack:
        for block in blocks:
            hook = block.self_attn.v_proj.register_forward_hook
            stack.enter_context(hook(lambda _, __, v: v.index_fill(1, torch.tensor([sink]), 0)))
        assert loss.sel(condition="values_zero") == pytest.approx(
            loss_of(with_sink.reference, window), abs=1e-4
        )

    def without_peak(_, __, output):
        return output.masked_fill(output.abs() == output.abs().max(), 0)

    peaks = run["audit"]["peak_activation"].mean("prompt").values[:-1]
    with blocks[int(np.argmax(peaks >= peaks.max() / 2))].register_forward_hook(without_peak):
        assert loss.sel(condition="activation_zero") == pytest.approx(
            loss_of(with_sink.reference, window), abs=1e-4
        )


def test_a_model_with_no_sink_gets_no_mechanism_and_no_advice(audit, llama, tmp_path):
    audit(tmp_path, "--limit", 1, model=llama.folder)
    said = audit(tmp_path, "--limit", 2, model=llama.folder)
    page = visible_text(tmp_path / "report.html")
    assert set(sl.load_run(tmp_path)) == {"audit"}
    for text in (said, page):
        assert "This model has no sink" in text
        assert not re.search("What makes|What breaks|What must be kept|neurons at|undefined", text)


@pytest.fixture(scope="module")
def surveyed(with_sink):
    windows = sl.make_windows(with_sink.model, n_tokens=N_TOKENS, limit=3)
    return windows, AUDIT.describe(survey_sinks(with_sink.model, windows, 0))


@pytest.mark.parametrize(("share", "expected"), [(0.02, False), (0.1, True)])
def test_a_sink_takes_a_tenth_of_the_heads(surveyed, share, expected):
    survey = surveyed[1].copy(deep=True)
    survey["token_sink_rate"] = survey["token_sink_rate"].astype(float).clip(max=share)
    assert has_sink(survey) is expected


def test_a_peak_is_set_to_the_mean_of_the_other_windows_that_have_one(with_sink, surveyed):
    windows, survey = surveyed[0], surveyed[1].copy(deep=True)
    layer = massive_layer(survey)
    top = {"layer": layer, "rank": 0}
    survey["largest_position"].loc[top] = 5
    survey["largest_value"].loc[top] = [-2.67, 2.86, 4]
    survey["largest_dimension"].loc[top] = [3, 7, 9]
    alone = ablate(with_sink.model, windows, survey, 32, [4])
    assert "activation_mean" not in alone["condition"]
    assert alone.attrs["why_no_mean"].startswith("No two windows")

    survey["largest_dimension"].loc[top] = [3, 3, 9]
    loss = ablate(with_sink.model, windows, survey, 32, [4])["loss"].sel(
        condition="activation_mean"
    )

    def from_the_second_window(_, __, output):
        output[0, 5, 3] = 2.86

    with with_sink.reference.model.layers[layer].register_forward_hook(from_the_second_window):
        assert loss[0] == pytest.approx(loss_of(with_sink.reference, windows[0]), abs=1e-4)
    assert np.isnan(loss[2])


def test_a_sink_at_no_fixed_position_is_hidden_in_each_window(with_sink, surveyed):
    windows, survey = surveyed[0], surveyed[1].copy(deep=True)
    positions = [3, 12, 20]
    survey["token_sink_rate"].values[range(3), positions] = 0.9
    loss = ablate(with_sink.model, windows, survey, 32, [4])["loss"].sel(condition="hidden")
    expected = [
        loss_of(with_sink.reference, window, (position == KEY) & (KEY < QUERY))
        for window, position in zip(windows, positions, strict=True)
    ]
    np.testing.assert_allclose(loss, expected, atol=1e-4)


def test_the_last_block_counts_where_it_alone_has_a_massive_activation(surveyed):
    survey = surveyed[1].copy(deep=True)
    survey["peak_activation"][:, -1], survey["n_massive"][:, -1] = 5000, 1
    peak = found(survey)["massive_activation"]
    assert (peak.verdict, peak.estimate.mean, massive_layer(survey)) == ("yes", 5000, 2)
    survey["peak_activation"][:, 1], survey["n_massive"][:, 1] = 2000, 1
    assert float(peaks_by_layer(survey).max()) == 2000


def test_in_bfloat16_a_condition_that_changes_nothing_costs_nothing():
    model = sl.load_model("openai-community/gpt2", dtype="bfloat16")
    windows = sl.make_windows(model, n_tokens=48, limit=1)
    loss = ablate(model, windows, survey_sinks(model, windows, 0), 48, [1])["loss"]
    assert loss.sel(condition="window_first_0") == loss.sel(condition="plain")


def test_smollm2_keeps_its_sink_under_a_sliding_window(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = tmp_path / "mistral"
    folder.mkdir()
    for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / file).symlink_to(hf_hub_download(name, file))
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 64}))
    model = sl.load_model(folder)
    survey = AUDIT.describe(survey_sinks(model, sl.make_windows(model, limit=1), 0))
    assert main_sink(survey) == 0 and sink_shares(survey)[0] > 0.7
    assert "Attention slides over 64 keys in 30 of 30 layers" in found(survey)["late_sink"].note


def test_a_grown_and_streamed_audit_equals_a_whole_one(audit, cli, tmp_path):
    audit(tmp_path / "whole", "--limit", 3)
    for limit in (2, 3):
        audit(tmp_path / "grown", "--limit", limit, "--max-memory", "700MB")
    for name, result in sl.load_run(tmp_path / "grown").items():
        xr.testing.assert_allclose(result, sl.load_run(tmp_path / "whole")[name], atol=1e-4)
    page = tmp_path / "both.html"
    assert cli("compare", tmp_path / "whole", tmp_path / "grown", "--out", page).exit_code == 0
    assert "The audits side by side" in page.read_text() and "fille" not in visible_text(page)


def test_owen_et_als_figures_for_gpt2(cli, real, reference_data, tmp_path):
    """Owen et al. (arXiv 2503.22329) report these peaks, and a small rise in loss without one."""
    flags = ["--text", reference_data / "wikitext-2-test.txt", "--window-tokens", 64, "--limit", 2]
    flags += ["--bos", "--set", "audit.first=[4]", "--out", tmp_path]
    assert cli("run", "audit", "--model", "openai-community/gpt2", *flags).exit_code == 0
    run = sl.load_run(tmp_path)
    largest = run["audit"].sel(prompt=0, rank=0, layer=slice(2, 9))
    published = [2480, 2672, 2816, 2912, 2976, 3008, 3024, 3040]
    np.testing.assert_allclose(largest["largest_value"], published, rtol=0.005)
    assert (largest["largest_dimension"] == 447).all()
    loss = run["sink_ablations"]["loss"].mean("prompt").to_series()
    assert abs(loss["activation_zero"] - loss["plain"]) < 0.05 and "activation_mean" not in loss
    assert loss["hidden"] > loss["plain"] + 1
    assert "build a peak" in undone(run["sink_ablations"], "activation_zero")


@pytest.mark.slow
def test_gpt2s_perplexity_on_the_first_windows_of_wikitext(real, reference_data):
    model = real("gpt2")
    windows = sl.make_windows(model, reference_data / "wikitext-2-test.txt", 1024, bos=True)
    assert len(windows) == 280
    loss = sl.measure_loss(model, windows[:20])["loss"]
    assert float(np.exp(loss.mean())) == pytest.approx(31.36, abs=0.01)
