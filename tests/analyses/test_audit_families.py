"""The audit of every listed family, in its released shape, against plain transformers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import sinklens as sl
from sinklens.analyses.audit.ablations import ablate
from sinklens.analyses.audit.survey import survey_sinks
from sinklens.results.sink_audit import LEARNED, main_sink
from tests.families import RELEASED_SHAPES, save_released

N_TOKENS, N_KEPT = 70, 8
QUERY, KEY = torch.arange(N_TOKENS)[:, None], torch.arange(N_TOKENS)


class EagerAttention(TorchFunctionMode):
    """Hides keys at transformers' own softmax, and keeps each layer's pattern and what it sees.

    gpt-oss's learned sinks are one more key there, which `hidden` may include.
    """

    def __init__(self, n_tokens, hidden):
        super().__init__()
        self.n_tokens, self.hidden, self.patterns, self.visible = n_tokens, hidden, [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_softmax = func in (F.softmax, torch.softmax, torch.Tensor.softmax)
        if not is_softmax or args[0].ndim < 3 or args[0].shape[-1] < self.n_tokens:
            return func(*args, **kwargs)
        scores = args[0]
        if self.hidden is not None:
            hidden = F.pad(self.hidden, (0, scores.shape[-1] - self.hidden.shape[-1]))
            scores = scores.masked_fill(hidden, -torch.inf)
        pattern = func(scores, *args[1:], **kwargs)
        self.patterns.append(pattern.flatten(0, -3))
        self.visible.append(scores.flatten(0, -3)[0, :, : self.n_tokens] > -1e3)
        return pattern


@torch.no_grad()
def eager_run(reference, ids, hidden=None):
    tokens = torch.tensor([ids])
    with EagerAttention(len(ids), hidden) as attention:
        logits = reference(input_ids=tokens, use_cache=False).logits[0]
    loss = float(F.cross_entropy(logits[:-1], tokens[0, 1:]))
    return loss, torch.stack(attention.patterns), torch.stack(attention.visible)


@pytest.mark.parametrize("name", RELEASED_SHAPES)
def test_the_audit_of_a_family_equals_transformers(name, tmp_path):
    reference = save_released(name, tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    (window,) = sl.make_windows(model, n_tokens=N_TOKENS, limit=1)
    survey = survey_sinks(model, [window], seed=0)
    plain_loss, patterns, visible = eager_run(reference, window.plain_ids)

    later = visible.tril(-1)[:, None]
    scores = ((patterns[..., :N_TOKENS] * later).sum(-2) / later.sum(-2))[..., :-32]
    learned = patterns[..., N_TOKENS:].sum(-1).mean(-1)
    measured = survey.isel(prompt=0).dropna("layer", subset=["sink_rate"])
    np.testing.assert_allclose(measured["sink_score"], scores.amax(-1), atol=1e-4)
    np.testing.assert_allclose(measured["first_token_score"], scores[..., 0], atol=1e-4)
    np.testing.assert_allclose(measured["learned_sink_score"], learned, atol=1e-4)
    has_sink = torch.maximum(scores.amax(-1), learned) > 0.3
    np.testing.assert_allclose(measured["sink_rate"], has_sink.float().mean(-1))
    assert measured["own_window"].values.tolist() == (visible[:, -1].sum(-1) % N_TOKENS).tolist()

    sink = main_sink(survey)
    assert sink != LEARNED
    masks = {
        "hidden": (sink == KEY) & (KEY < QUERY),
        "hidden_late": (sink == KEY) & (KEY < QUERY) & (QUERY >= 32),
        "window_first_0": KEY <= QUERY - N_KEPT,
        "window_first_4": (KEY <= QUERY - N_KEPT) & (KEY >= 4),
    }
    expected = [eager_run(reference, window.plain_ids, mask)[0] for mask in masks.values()]
    loss = ablate(model, [window], survey, N_KEPT, [4])["loss"].isel(prompt=0)
    np.testing.assert_allclose(
        loss.sel(condition=["plain", *masks]), [plain_loss, *expected], atol=1e-4
    )


def test_learned_sinks_are_counted_and_hidden(cli, tmp_path):
    reference = save_released("gpt-oss", tmp_path / "model")
    for layer in reference.model.layers:
        layer.self_attn.sinks.data.fill_(8)
    reference.save_pretrained(tmp_path / "model")
    flags = ["--window-tokens", N_TOKENS, "--limit", 1, "--out", tmp_path / "run"]
    said = " ".join(cli("run", "audit", "--model", tmp_path / "model", *flags).output.split())
    run = sl.load_run(tmp_path / "run")
    (window,) = sl.make_windows(sl.load_model(tmp_path / "model"), n_tokens=N_TOKENS, limit=1)

    on_sinks = float(eager_run(reference, window.plain_ids)[1][..., -1].mean())
    page = (tmp_path / "run" / "report.html").read_text()
    assert "their learned sink" in said and "weights. 100%" in said
    assert f"learned sinks take {on_sinks:.0%} of all attention" in page
    assert (run["audit"]["sink_rate"] == 1).all() and "sink_neurons" not in run
    ablations = run["sink_ablations"].isel(prompt=0)
    for condition, first_query in (("hidden", 0), ("hidden_late", 32)):
        hidden = (torch.arange(N_TOKENS + 1) == N_TOKENS) & (first_query <= QUERY)
        expected = eager_run(reference, window.plain_ids, hidden)[0]
        assert ablations["loss"].sel(condition=condition) == pytest.approx(expected, abs=1e-4)
    assert ablations["sink_rate"].sel(condition=["plain", "hidden"]).values.tolist() == [1, 0]


def test_a_window_that_the_model_has_already_is_said_to_change_nothing(tmp_path):
    save_released("Mistral", tmp_path / "sliding", sliding_window=32)
    save_released("Gemma 3", tmp_path / "mixed")
    kept = sl.keep_window(32, first=4)

    model = sl.load_model(tmp_path / "sliding")
    windows = sl.make_windows(model, n_tokens=N_TOKENS, limit=1)
    with pytest.warns(sl.SinklensWarning, match="equals the plain run"):
        result = sl.measure_loss(model, windows, [kept])
    assert "changes nothing in the 3 of 3 attention layers" in result.attrs["own_conditions"]
    ablations = ablate(model, windows, survey_sinks(model, windows, 0), 32, [4])
    assert not any("window" in name for name in ablations["condition"].values)

    model = sl.load_model(tmp_path / "mixed")
    result = sl.measure_loss(model, sl.make_windows(model, n_tokens=N_TOKENS, limit=1), [kept])
    assert "changes nothing in the 2 of 3 attention layers" in result.attrs["own_conditions"]
