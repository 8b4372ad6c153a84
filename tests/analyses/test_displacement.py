from dataclasses import replace

import numpy as np
import pytest
import torch

import sinklens as sl
from tests.oracles import hooked_run, transformers_run


def norm(values):
    return values.square().sum((1, 3)).sqrt()


def test_terms_equal_their_definitions(tiny):
    result = sl.measure_displacement(tiny.model, tiny.pairs)
    for index, pair in enumerate(tiny.pairs):
        start, stop = pair.filler_span
        plain, filled = (hooked_run(tiny.model, ids) for ids in (pair.plain_ids, pair.filled_ids))
        rest = [key for key in range(len(pair.filled_ids)) if not start <= key < stop]
        a, b = plain.patterns[:, :, start:].double(), filled.patterns[:, :, stop:].double()
        v, new_v = plain.values.double(), filled.values.double()
        z, new_z = plain.z[:, start:].double(), filled.z[:, stop:].double()
        kept = b[..., rest].sum(-1, keepdim=True)
        mix = "lhqk,lkhd->lqhd"
        terms = [
            (kept.transpose(1, 2) - 1) * z,
            torch.einsum(mix, b[..., start:stop], new_v[:, start:stop]),
            torch.einsum(mix, b[..., rest] - kept * a, v),
            torch.einsum(mix, b[..., rest], new_v[:, rest] - v),
        ]
        moved = new_z - z
        torch.testing.assert_close(sum(terms), moved, atol=1e-5, rtol=0)
        expected = {
            "relative_norm": norm(moved) / norm(z),
            "cosine": (z * new_z).sum((1, 3)) / norm(z) / norm(new_z),
            "lambda": kept.mean((2, 3)),
            "affine_error": norm(terms[2] + terms[3]) / norm(moved),
            "share": torch.stack([(t * moved).sum((1, 3)) / norm(moved) ** 2 for t in terms], -1),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(result[name][index], values, atol=1e-4, err_msg=name)


def test_the_position_baseline_equals_a_masked_run_of_transformers(tiny):
    pair = tiny.pairs[1]
    result = sl.measure_displacement(tiny.model, [pair], baseline="position")
    hidden, filled = (
        transformers_run(tiny.reference, pair.filled_ids, span).z[:, pair.filler_span[1] :]
        for span in (pair.filler_span, None)
    )
    np.testing.assert_allclose(
        result.relative_norm[0], norm(filled - hidden) / norm(hidden), atol=1e-4
    )


@pytest.mark.parametrize("name", ["smollm2", "pythia", "gpt2"])
def test_the_first_layer_is_affine_against_the_position_control(real, name):
    pairs = sl.make_pairs(real(name))[:2]
    result = sl.measure_displacement(real(name), pairs, layers=[0, 5], controls=["position"])
    error = result.affine_error_by_baseline
    assert (error.sel(layer=0, baseline="position") < 1e-6).all()
    assert error.sel(layer=5).mean() > 0.5
    # The shares sum to 1 by construction, so the bias term is checked against the model's own.
    pair = pairs[0]
    (start, stop), n = pair.filler_span, len(pair.question)
    plain, filled = (hooked_run(real(name), ids) for ids in (pair.plain_ids, pair.filled_ids))
    moved = filled.z[5, -n:] - plain.z[5, -n:]
    on_filler = filled.patterns[5, :, -n:, start:stop]
    bias = torch.einsum("hqk,khd->qhd", on_filler, filled.values[5, start:stop])
    expected = (bias * moved).sum((0, 2)) / moved.square().sum((0, 2))
    np.testing.assert_allclose(
        result.share.sel(prompt=0, layer=5, term="bias"), expected, atol=2e-3
    )


def test_the_affine_verdict_quotes_no_control_of_another_baseline(llama):
    shift = sl.measure_displacement(llama.model, llama.pairs, 0, "position", controls=sl.CONTROLS)
    verdict = sl.judge_claims(shift).iloc[1]
    plain = sl.measure_displacement(llama.model, llama.pairs, 0)["affine_error"]
    assert verdict["mean"] == pytest.approx(plain.mean().item(), rel=1e-4)
    assert not verdict["controls"] and "not comparable" in verdict["note"]


def test_the_plane_is_the_pca_of_both_runs(llama):
    result, pair = sl.measure_displacement(llama.model, llama.pairs), llama.pairs[1]
    n = len(pair.question)
    runs = [transformers_run(llama.reference, pair.ids(name)) for name in ("plain", "filled")]
    points = np.concatenate([run.z[1, -n:, 2].double() for run in runs])
    variances, axes = np.linalg.eigh(np.cov(points.T))
    expected = (points - points.mean(0)) @ axes[:, [-1, -2]]
    cell = result.sel(example=1, layer=1, head=2)
    actual = cell.plane.values[:, :n].reshape(-1, 2)
    np.testing.assert_allclose(actual * np.sign(actual[0] * expected[0]), expected, atol=1e-4)
    np.testing.assert_allclose(cell.explained_variance, variances[[-1, -2]] / sum(variances), 1e-4)


def test_no_displacement_has_no_shares(llama):
    pair = llama.pairs[0]
    unmoved = replace(pair, fillers={**pair.fillers, "filled": ()})
    result = sl.measure_displacement(llama.model, [unmoved])
    assert (result.relative_norm == 0).all()
    assert result.share.isnull().all() and result.affine_error.isnull().all()


def test_a_hook_that_breaks_the_identity_gives_nan_and_a_warning(llama):
    def double_one_head(z, hook):
        z[:, :, 1] *= 2

    hooks = llama.model.hooks([("blocks.0.attn.hook_z", double_one_head)])
    with hooks, pytest.warns(sl.SinklensWarning, match=r"\(0\.1\)"):
        result = sl.measure_displacement(llama.model, llama.pairs, layers=0)
    assert result.affine_error.isnull().all("prompt").values.tolist() == [
        [False, True, False, False]
    ]
    assert result.relative_norm.notnull().all()
