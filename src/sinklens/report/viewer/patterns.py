"""The folded attention patterns of a result's example prompts."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float
from plotly.subplots import make_subplots

from sinklens.errors import SinklensError
from sinklens.report import style
from sinklens.report.heads import choose_heads, has_examples, head_title, require_examples
from sinklens.report.viewer.tokens import visible
from sinklens.results.no_filler import has_no_filler
from sinklens.results.upgrade import as_current

STEPS = 1000  # a page holds weights in thousandths
_MAX_TICKS = 40
_FOLD = re.compile(r" \[(\d+) (filler )?tokens\]")


@dataclass(frozen=True)
class Patterns:
    """Every head's pattern on one prompt. The lists hold the plain run, then any filled one."""

    prompt: int
    weights: xr.DataArray
    tokens: list[list[str]]
    starts: list[list[int]]
    """Each cell's first position, and then the run's length."""
    filler_start: int
    """The filler's first cell in the filled run."""

    @property
    def labels(self) -> list[str]:
        return [style.CONDITION_LABELS[name] for name in self.weights["condition"].values]

    def of(self, layer: int, head: int) -> list[Float[np.ndarray, "_query _key"]]:
        both = self.weights.sel(layer=layer, head=head).values.astype(float)
        sizes = map(len, self.tokens)
        return [run[:size, :size] for run, size in zip(both, sizes, strict=True)]

    def steps(self, layer: int, head: int) -> list[list[list[int]]]:
        """For viewer.js: each run's rows up to the diagonal, as counts of 1 / STEPS."""
        runs = [np.rint(np.nan_to_num(run) * STEPS).astype(int) for run in self.of(layer, head)]
        return [[row[: at + 1] for at, row in enumerate(run.tolist())] for run in runs]

    def runs(self) -> list[dict[str, Any]]:
        """For viewer.js: each run's name, its labels and the cells of its filler."""
        start, n_plain = self.filler_start, len(self.tokens[0])
        return [
            {
                "label": label,
                "tokens": visible(run),
                "starts": starts,
                "filler": [start, start + len(run) - n_plain],
            }
            for label, run, starts in zip(self.labels, self.tokens, self.starts, strict=True)
        ]


def stored_patterns(attention: xr.Dataset) -> dict[int, Patterns]:
    """By prompt label, for those of the result's prompts that have patterns."""
    attention = as_current(attention)
    if not has_examples(attention, "view_pattern") or "token" not in attention:
        return {}
    views, examples = _by_prompt(attention, "view_example"), _by_prompt(attention, "example")
    found = {}
    for prompt, view in views.items():
        if prompt in examples and prompt in attention["prompt"].values:
            patterns = _read(prompt, view["view_pattern"], view["view_token"], examples[prompt])
            if patterns:
                found[prompt] = patterns
    return found


def _by_prompt(result: xr.Dataset, dimension: str) -> dict[int, xr.Dataset]:
    """Split a result along a dimension of prompts, of which a user may have selected one."""
    if dimension not in result.dims:
        return {result[dimension].item(): result} if dimension in result.coords else {}
    prompts = result[dimension].values.tolist()
    return {prompt: result.isel({dimension: at}) for at, prompt in enumerate(prompts)}


def _read(
    prompt: int, weights: xr.DataArray, labels: xr.DataArray, example: xr.Dataset
) -> Patterns | None:
    """Return None if the patterns' labels are not the example's tokens."""
    conditions = [name for name in style.CONDITION_LABELS if name in weights["condition"]]
    weights = weights.sel(condition=conditions).transpose("condition", "layer", "head", ...)
    # Padding is told by the pattern, since a real token can decode to "".
    sizes = np.isfinite(weights.values[..., 0]).any((1, 2)).sum(-1)
    if not sizes.all():
        return None
    tokens = [
        labels.sel(condition=name).values[:size].tolist()
        for name, size in zip(conditions, sizes, strict=True)
    ]
    texts = [example["token"].sel(condition=name).values.tolist() for name in conditions]
    if not all(label in texts[0] or _FOLD.fullmatch(label) for label in tokens[0]):
        return None
    starts = list(map(_cell_starts, tokens, texts))
    filler_start = int(np.searchsorted(starts[0], int(example.get("filler_start", 0))))
    return Patterns(prompt, weights, tokens, starts, filler_start)


def _cell_starts(labels: list[str], texts: list[str]) -> list[int]:
    """Return each cell's first position. A real token can look like the label of a fold."""
    starts = [0]
    for label in labels:
        is_token = starts[-1] < len(texts) and label == texts[starts[-1]]
        fold = None if is_token else _FOLD.fullmatch(label)
        starts.append(starts[-1] + (int(fold[1]) if fold else 1))
    return starts


def ranking_mass(attention: xr.Dataset) -> str:
    """Return the name of the variable by which figures choose their heads."""
    return "first_token_mass" if has_no_filler(attention) else "filler_mass"


def choose_patterns(attention: xr.Dataset, layer: int, head: int, prompt: int | None) -> Patterns:
    """Those of `prompt`, or else of the result's first prompt, once checked to hold the head."""
    require_examples(attention, "view_pattern", "attention")
    shares = attention[[ranking_mass(attention)]]
    if "prompt" not in shares.dims:
        shares = shares.expand_dims("prompt")
    choose_heads(shares, ranking_mass(attention), [(layer, head)])
    stored = stored_patterns(attention)
    prompt = shares["prompt"].values[0].item() if prompt is None else prompt
    if prompt not in stored:
        others = (
            f"Choose prompt {' or '.join(map(str, stored))}, or measure" if stored else "Measure"
        )
        raise SinklensError(
            f"This result has no attention patterns of prompt {prompt}: they are stored for the "
            f"first prompts only. {others} it alone: measure_attention(model, [pairs[{prompt}]])."
        )
    return stored[prompt]


def attention_pattern(
    attention: xr.Dataset, layer: int, head: int, prompt: int | None = None
) -> go.Figure:
    """What `head_view` shows, as a Plotly figure."""
    patterns = choose_patterns(attention, layer, head, prompt)
    titles = [f"{head_title(layer, head)}, {label}" for label in patterns.labels]
    figure = make_subplots(cols=len(titles), subplot_titles=titles, horizontal_spacing=0.14)
    runs = zip(patterns.tokens, patterns.of(layer, head), strict=True)
    for column, (tokens, pattern) in enumerate(runs, start=1):
        heatmap = go.Heatmap(
            z=np.where(np.tri(len(tokens), dtype=bool), pattern, np.nan),
            coloraxis="coloraxis",
            hoverongaps=False,
            hovertemplate="Query %{y}, key %{x}: %{z:.3f}<extra></extra>",
        )
        figure.add_trace(heatmap, row=1, col=column)
        # Integer axes, since Plotly would merge the rows of equal tokens.
        starts = patterns.starts[column - 1]
        ticks = list(range(0, len(tokens), -(-len(tokens) // _MAX_TICKS)))
        axis = {
            "tickvals": ticks,
            "ticktext": [f"{style.token_text(tokens[at])} ({starts[at]})" for at in ticks],
            "tickfont": {"size": 9},
            "showgrid": False,
        }
        figure.update_xaxes(axis, title="Key", tickangle=-90, col=column)
        figure.update_yaxes(axis, title="Query", autorange="reversed", col=column)
    colours = {
        "colorscale": ["white", style.BLUE],
        "cmin": 0,
        "cmax": 1,
        "colorbar": {"title": {"text": "Attention weight", "side": "right"}, "thickness": 12},
    }
    figure.update_annotations(font_size=13)
    return style.styled(figure, height=600, margin={"t": 36}, coloraxis=colours)
