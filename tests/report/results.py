"""Results with the analyses' layout and random numbers, built with no model."""

import numpy as np
import xarray as xr

from sinklens.report.answers import answers_of, column_of
from sinklens.report.caveats import caveats
from sinklens.report.sections import by_analysis, findings_in
from sinklens.report.terminal import as_text

CONDITIONS = ["plain", "filled"]
CONTROLS = ["position", "other_filler", "prose"]
TERMS = ["scale", "bias", "reweighting", "value"]
PER_HEAD = ("prompt", "layer", "head")
FILLER_START, FILLER_STOP = 3, 8
HOSTILE = [
    "</script><script>window.injected=1</script>",
    "<img src=x onerror=window.injected=1>",
    "<b>bold</b>",
    "<!--<script>",
]


def attention_result(n_prompts=6, layers=(0, 1, 2), n_heads=4, n_tokens=12, controls=True):
    """`n_tokens` is the plain example's length. The filler is folded into 2 cells of the view."""
    rng = np.random.default_rng(0)
    heads = (len(layers), n_heads)
    plain = [*HOSTILE, *(f" t{at}" for at in range(len(HOSTILE), n_tokens))]
    filled = plain[:FILLER_START] + [" /"] * (FILLER_STOP - FILLER_START) + plain[FILLER_START:]
    profile = np.full((1, 2, *heads, len(filled) + 2), np.nan)
    for condition, tokens in enumerate([plain, filled]):
        profile[0, condition, ..., : len(tokens) - 1] = rng.random((*heads, len(tokens) - 1))

    cells = plain[:128]
    views = [cells, [*cells[:FILLER_START], "filler 1", "filler 2", *cells[FILLER_START:]]]
    pattern = np.full((2, *heads, len(views[1]), len(views[1])), np.nan, dtype="float32")
    for condition, size in enumerate(map(len, views)):
        weights = np.tril(rng.random((*heads, size, size), dtype="float32") ** 3 + 1e-6)
        pattern[condition, ..., :size, :size] = weights / weights.sum(-1, keepdims=True)

    variables = {
        "filler_mass": (PER_HEAD, rng.random((n_prompts, *heads))),
        "js_divergence": (PER_HEAD, rng.random((n_prompts, *heads))),
        "uniform_filler_mass": (PER_HEAD[:2], np.full((n_prompts, len(layers)), 0.6)),
        "first_token_mass": (
            ("prompt", "condition", "layer", "head"),
            rng.random((n_prompts, 2, *heads)),
        ),
        "profile": (("example", "condition", "layer", "head", "position"), profile),
        "token": (
            ("example", "condition", "position"),
            [_padded([plain, filled], len(filled) + 2)],
        ),
        "filler_start": ("example", [FILLER_START]),
        "filler_stop": ("example", [FILLER_STOP]),
        "view_pattern": (("condition", "layer", "head", "view_query", "view_key"), pattern),
        "view_token": (("condition", "view_key"), _padded(views, len(views[1]))),
    }
    controlled = ["filler_mass", "js_divergence", "first_token_mass"] if controls else []
    return _result("attention", variables, layers, n_heads, controlled)


def displacement_result(n_prompts=6, layers=(0, 1, 2), n_heads=4, n_tokens=9, controls=True):
    rng = np.random.default_rng(1)
    heads = (len(layers), n_heads)
    plane = np.full((1, 2, *heads, n_tokens + 2, 2), np.nan)
    plane[..., :n_tokens, :] = rng.normal(size=(1, 2, *heads, n_tokens, 2))
    tokens = [*HOSTILE, *(f" t{at}" for at in range(len(HOSTILE), n_tokens))][:n_tokens]
    measures = ["relative_norm", "cosine", "lambda", "affine_error"]
    variables = {name: (PER_HEAD, rng.random((n_prompts, *heads))) for name in measures} | {
        "share": ((*PER_HEAD, "term"), rng.dirichlet(np.ones(4), (n_prompts, *heads))),
        "plane": (("example", "condition", "layer", "head", "query", "component"), plane),
        "explained_variance": (
            ("example", "layer", "head", "component"),
            np.broadcast_to([0.61, 0.22], (1, *heads, 2)),
        ),
        "query_token": (("example", "query"), _padded([tokens], n_tokens + 2)),
    }
    result = _result("displacement", variables, layers, n_heads, measures if controls else [])
    errors = [result["affine_error"], result["affine_error"] / 4]
    result["affine_error_by_baseline"] = xr.concat(errors, "baseline").transpose("prompt", ...)
    result = result.assign_coords(baseline=["plain", "position"])
    if not controls:
        result = result.sel(baseline=["plain"])
    return result.assign_coords(term=TERMS).assign_attrs(baseline="plain", space="hook_z")


def _padded(rows, length):
    return [row + [""] * (length - len(row)) for row in rows]


def _result(analysis, variables, layers, n_heads, controlled):
    result = xr.Dataset(
        variables,
        coords={"layer": list(layers), "head": range(n_heads), "condition": CONDITIONS},
        attrs={
            "analysis": analysis,
            "model": "lab/tiny",
            "revision": "main",
            "filler": '5 x " /"',
            "instruction": " ".join(HOSTILE),
            "user_hooks": "",
            "sinklens_version": "0.1.0",
        },
    )
    rng = np.random.default_rng(2)
    for name in controlled:
        values = rng.random((result.sizes["prompt"], len(CONTROLS), len(layers), n_heads))
        result[f"control_{name}"] = (("prompt", "control", "layer", "head"), values)
    for name, variable in result.data_vars.items():
        variable.attrs["long_name"] = name.replace("_", " ")
    return result.assign_coords(control=CONTROLS) if controlled else result


def findings(*results):
    """Return the caveats and findings of the report on these results, as sentences."""
    named = by_analysis(results)
    return caveats(named) + [str(finding) for finding in findings_in(named)]


def said(*results):
    """The table of answers, as the end of a command prints it."""
    return as_text(answers_of([column_of("Answer", by_analysis(results))]))
