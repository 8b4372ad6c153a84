"""Results that a user has selected from or averaged, as `attention.sel(layer=0)`."""

import xarray as xr

from sinklens.errors import SinklensError

_PER_HEAD = ("layer", "head")
_OF_DOSES = ("filler", "place", "length")
_BY_CONDITION = {
    "sinks": ("prompt", "condition", *_PER_HEAD, "slot"),
    "mlp": ("prompt", "condition", "layer", "size"),
    "outputs": ("prompt", "condition"),
    "choices": ("prompt", "condition", "choice"),
    "lens": ("prompt", "condition", "layer"),
    "trace": ("prompt", "condition", "layer", "token"),
    "behaviour": ("prompt", "condition", "sample", "k"),
}
_NEEDED = {
    **_BY_CONDITION,
    "sweep": ("prompt", *_OF_DOSES),
    **dict.fromkeys(("attention", "displacement", "patching", "hiding"), ("prompt", *_PER_HEAD)),
    **dict.fromkeys(("census", "relations", "responses", "head_scores"), _PER_HEAD),
    "filler_patching": ("prompt", "layer"),
    "top_heads": ("prompt", "selection", "k"),
    "head_set": ("prompt",),
}
_RESTORED = (
    "prompt",
    *_PER_HEAD,
    "control",
    "kv_head",
    "site",
    "segment",
    "k",
    "revision",
    *_OF_DOSES,
)
_REFUSED = ("condition", "example", "baseline", "term", "relation", "selection")

# A selection leaves no trace of which variables had the dimension, so those without it are listed.
_OF_EXAMPLES = ("token", "filler_start", "filler_stop", "query_token", "view_token")
_OF_RELATIONS = ("n_pairs", "k", "category")
_OF_PROMPTS = ("baseline_", "source_", "destination_", "prompt_digest")


def with_dimensions(result: xr.Dataset) -> xr.Dataset:
    """`result` with each scalar coordinate a dimension again, once checked to lack none."""
    analysis = result.attrs["analysis"]
    scalars = [str(name) for name, labels in result.coords.items() if not labels.dims]
    for dimension in (name for name in _RESTORED if name in scalars):
        labels, result = [result[dimension].item()], result.drop_vars(dimension)
        result = result.assign(
            {
                name: variable.expand_dims({dimension: labels})
                for name, variable in result.data_vars.items()
                if _had(analysis, variable, dimension)
            }
        )
    for dimension in (*_NEEDED.get(analysis, ()), *(name for name in _REFUSED if name in scalars)):
        if not result.sizes.get(dimension):
            raise SinklensError(
                f"The {analysis} result has lost its {dimension} dimension, which a report needs. "
                "Pass it without averaging, since the report takes its own means and intervals. "
                "To show a part, select prompts, layers or heads, as in result.sel(layer=[0])."
            )
    if analysis in _BY_CONDITION and not {"plain", "filled"} <= set(result["condition"].values):
        raise SinklensError(
            f'The {analysis} result must keep its "plain" and "filled" conditions, which a report '
            "compares. Any control, and ARM, may be left out."
        )
    return result


def _had(analysis: str, variable: xr.DataArray, dimension: str) -> bool:
    name = str(variable.name)
    if (analysis, dimension) == ("sinks", "head"):
        return name.endswith(("_score", "_drain", "_mass"))
    if (analysis, dimension) == ("sinks", "layer"):
        return "new_sink" not in name
    if (analysis, dimension) == ("behaviour", "k"):
        return name == "pass_at_k"
    if dimension == "control":
        return name.startswith("control_")
    if name in _OF_EXAMPLES + _OF_RELATIONS or name.startswith("ranked_"):
        return False
    if dimension == "prompt":
        return "example" not in variable.dims and name != "view_pattern"
    return not name.startswith(_OF_PROMPTS) and (name, dimension) != ("uniform_filler_mass", "head")
