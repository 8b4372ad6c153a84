"""Bringing what an earlier release stored up to date, as it is read.

This is the one file that knows of older runs. Its tables record what releases 0.1 to 0.3 wrote,
so a new analysis or variable adds nothing here. A new setting adds the value that older runs had.
"""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path, PureWindowsPath
from typing import Any, cast

import numpy as np
import xarray as xr

from sinklens.digests import digest
from sinklens.prompts.problems import examples_and_problems
from sinklens.results.lookup import is_result_of
from sinklens.results.manifest import Manifest
from sinklens.results.no_filler import drop_filler_parts, has_no_filler
from sinklens.results.trends import with_trends
from sinklens.results.variables import Interval, Question

_SUBJECTS = {
    "attention": (Question.ATTENTION, "Attention"),
    "displacement": (Question.ATTENTION, "Displacement"),
    "sinks": (Question.SINKS, "Sinks"),
    "trace": (Question.SINKS, "Sinks traced"),
    "lens": (Question.COMPUTES, "Logit lens"),
    "mlp": (Question.COMPUTES, "MLP activations"),
    "behaviour": (Question.HELPS, "Behaviour"),
    "outputs": (Question.HELPS, "Behaviour"),
    "choices": (Question.HELPS, "Multiple choice"),
    "sweep": (Question.HELPS, "Sweep"),
    "head_scores": (Question.KINDS, "Head scores"),
    "census": (Question.KINDS, "Head types"),
    "relations": (Question.KINDS, "Relations"),
    "responses": (Question.KINDS, "Response types"),
    "filler_patching": (Question.COMPUTES, "Patching the filler"),
    "hiding": (Question.COMPUTES, "Patching the filler"),
    "patching": (Question.HEADS, "Patching heads"),
    "top_heads": (Question.HEADS, "Patching heads"),
    "head_set": (Question.HEADS, "Patching heads"),
}
_FILLED, _CHANGE = {"compared": "filled"}, {"compared": "change"}
_SHARE = {"interval": Interval.WILSON.value}
_SHARE_CHANGE = {"interval": Interval.BONETT_PRICE.value}
_ACCURACY = _SHARE | {"compared": "plain filled change"}
_SUMMARISED = {"summary": "yes"}
_HEAD_SCORES = "previous_token duplicate_token induction entropy distance self_attention"
_VARIABLE_ATTRS: dict[str, dict[str, dict[str, str]]] = {
    "attention": {"filler_mass": _FILLED, "js_divergence": _FILLED},
    "displacement": {"relative_norm": _FILLED, "affine_error": _FILLED},
    "sinks": {"sink_rate": _CHANGE, "n_new_sinks": _FILLED},
    "mlp": {"near_zero": _CHANGE},
    "outputs": {"kl": _FILLED, "answer_logprob": _CHANGE},
    "behaviour": {
        "accuracy": _ACCURACY,
        "pass_at_k": _SHARE,
        "unfinished": _SHARE,
        "unreadable": _SHARE,
    },
    "choices": {"correct": _ACCURACY, "choice_mass": _CHANGE},
    "sweep": {"accuracy_change": _SHARE_CHANGE, "correct_change": _SHARE_CHANGE},
    "head_scores": dict.fromkeys(_HEAD_SCORES.split(), _SUMMARISED),
    "census": {"function_type": _SUMMARISED},
    "relations": {"score": _SUMMARISED, "suppression": _SUMMARISED},
    "responses": {"response_type": _SUMMARISED, "prose_response_type": _SUMMARISED},
}
# By analysis, the variables that have each of these attributes, as do their controls.
_NEEDS = {
    "needs_filler": {
        "attention": "filler_mass uniform_filler_mass text_filler filler_start filler_stop",
        "displacement": "lambda share affine_error affine_error_by_baseline plane "
        "explained_variance query_token",
        "sinks": "filler_value_drain filler_weighted_mass text_filler",
        "trace": "n_sinks",
    },
    "needs_contrast": {
        "attention": "js_divergence",
        "displacement": "relative_norm cosine",
        "outputs": "kl",
        "sinks": "n_new_sinks new_sink_token new_sink_index new_sink_layer new_sink_norm "
        "new_sink_plain_norm new_sink_attention new_sink_plain_attention",
    },
}
_EMBEDDED_TEXT = "sinklens's model-written text"
_OWN_PROMPT_SETS = {
    "generated additions, after 5 solved examples": "generated addition problems of difficulty 2",
    f"windows of {_EMBEDDED_TEXT}": _EMBEDDED_TEXT,
}
# Each setting added since 0.1, with the value that gives what a run without it did.
_LATER_SETTINGS: dict[str, Any] = {
    "backend": "auto",
    "trust_remote_code": False,
    "context_column": None,
    "choices_column": None,
    "answer_base": None,
    "header": None,
    "ignore_columns": None,
    "skip_bad_rows": False,
    "template": None,
    "bos": True,
    "examples": None,
    "examples_split": None,
    "shots": None,
    "history": [],
    "chat_options": {},
    "assistant_opening": None,
    "join": "ids",
    "options": {},
    "fill_examples": False,
    "intermediate_columns": None,
    "text": None,
    "window_tokens": None,
    "task": None,
    "difficulty": 2,
    "task_seed": 0,
    "filler": {"ids": None},
    "patching": {"metric": None, "n_random": 3, "sizes": None},
    "behaviour": {
        "stop": [],
        "noise_seeds": 0,
        "server": None,
        "server_model": None,
        "concurrency": 8,
    },
    "choices": {"limit": None, "rotate": False, "noise_seeds": 2},
    "sweep": {"stop": []},
    "trace": {"limit": 24, "n_neurons": 5, "seed": 0},
}
_LATER_MANIFEST_KEYS: dict[str, Any] = {
    "finished": True,
    "notes": [],
    "failures": {},
    "undefined": {},
    "settings": _LATER_SETTINGS,
}
_ON_ADDITIONS = ("answers", "decode", "protocol", "swap")
_SECTIONS = {
    *_ON_ADDITIONS,
    *("audit", "behaviour", "cache", "census", "choices", "mlp", "patching", "precision"),
    *("reasoning", "sweep", "trace"),
}
# These settings do more when they are given than when they have the same value by default.
_MEANS_MORE_IF_GIVEN: dict[tuple[str, ...], Any] = {
    ("bos",): True,
    ("controls",): ["position", "other_filler", "prose"],
    ("arm",): {"enabled": True, "layer": 0, "c": 0.13, "q": 99.5, "seed": 0},
    ("chunk_size",): 32,
    ("behaviour", "batch_size"): 32,
    ("patching", "filler_sites"): ["resid", "kv"],
}
# What every page of a kind held, before pages named sinklens as their generator.
_PAGE_MARKS = {
    "report": (
        b'<link rel="icon" href="data:,">\n<style>',
        b'<nav aria-label="Contents">',
        b'<a href="#findings">Findings</a>',
        b'<a href="#settings">Settings</a>',
    ),
    "index": (b"<title>What meaningless tokens do</title>",),
    "comparison": (b'<meta name="generator" content="sinklens compare">',),
}
_ROUNDING = 1e-8


def up_to_date(name: str, result: xr.Dataset) -> xr.Dataset:
    """Return a result with today's attributes and layout. One that has them is left as it is.

    Args:
        name: The name that the result is stored under.
        result: The result, as any release wrote it.
    """
    if "server" in result.attrs and "dtype" not in result.attrs:
        result = result.assign_attrs(dtype="unknown")
    if result.attrs.get("analysis", name) == "decode" and "method" in result.coords:
        result = _with_readers(result)
    if "question" not in result.attrs:
        result = _with_subject(name, result)
    if "prompt_set" not in result.attrs and (own := result.attrs.get("own_prompts")):
        result = result.assign_attrs(prompt_set=_OWN_PROMPT_SETS.get(own, own))
    if is_result_of(result, "sink_ablations") and "interventions" not in result.attrs:
        result = _with_windows(result)
    if is_result_of(result, "protocol") and result.attrs.get("method_version") == 1:
        result = _with_trends_above_zero(result)
    if has_no_filler(result) and _has_filler_parts(result):
        result = _without_filled_run(result)
    return result


def _with_trends_above_zero(protocol: xr.Dataset) -> xr.Dataset:
    """Fit the trends again from the cells. 0.3 counted the plain run among the lengths."""
    trends = {"correct_trend", "answer_logprob_trend"}
    cells = {"correct_change", "answer_logprob_change"}
    if "length" in protocol.dims and trends | cells <= set(protocol.data_vars):
        return with_trends(protocol).assign_attrs(method_version=2)
    # A caller's selection may lack the cells that they are fitted to.
    return protocol.drop_vars(trends, errors="ignore")


def _has_filler_parts(result: xr.Dataset) -> bool:
    is_displacement = is_result_of(result, "displacement") and "relative_norm" in result
    return is_displacement or "filler" in result.attrs or "filled" in result.get("condition", ())


def _without_filled_run(result: xr.Dataset) -> xr.Dataset:
    """Drop the runs and the variables of a filler, which up to 0.3 were stored without one too.

    A result that held nothing else stays whole.
    """
    marked = result.copy()
    for attribute, by_analysis in _NEEDS.items():
        if is_result_of(result, *by_analysis):
            names = by_analysis[result.attrs["analysis"]].split()
            for name, values in marked.data_vars.items():
                if str(name).removeprefix("control_") in names or "sink" in values.dims:
                    values.attrs[attribute] = "yes"
    described = result.attrs.get("own_conditions", "")
    if own_fillers := re.findall(r"(?:^|; )([^;]+?): [1-9]\d* tokens of ", described):
        marked.attrs.setdefault("own_fillers", ", ".join(own_fillers))
    if is_result_of(result, "behaviour", "choices") and "condition" in result.dims:
        noise = re.findall(r"(random_\d+): 0 tokens of ", described)
        marked = marked.drop_sel(condition=noise, errors="ignore")
        others = [part for part in described.split("; ") if part.partition(":")[0] not in noise]
        marked.attrs["own_conditions"] = "; ".join(others)
        if not marked.attrs["own_conditions"]:
            del marked.attrs["own_conditions"]
    rest = drop_filler_parts(marked)
    return rest if rest.data_vars else marked


def _with_subject(name: str, result: xr.Dataset) -> xr.Dataset:
    """Add the question that a result answers, and how its variables are summarised."""
    analysis = result.attrs.get("analysis", name)
    is_built_in = analysis in _SUBJECTS and not _is_of_views(result)
    has_captions = any("caption" in values.attrs for values in result.data_vars.values())
    if not is_built_in and not has_captions:
        return result

    result = result.copy()
    question, topic = Question.YOUR_OWN, Question.YOUR_OWN.value
    known_attrs: Mapping[str, Mapping[str, str]] = {}
    if is_built_in:
        question, topic = _SUBJECTS[analysis]
        known_attrs = _VARIABLE_ATTRS.get(analysis, {})
        if analysis == "attention":
            result = _with_texts(_with_one_view(result))
        if analysis == "sinks":
            over = "each run's own first 64 tokens, so the runs are not compared on the same ones"
            result.attrs.setdefault("sink_rate_over", over)
        if analysis == "mlp" and _first_mlp_is_unmoved(result):
            result.attrs.setdefault("first_mlp", "sees its own token alone")
    for variable, values in result.data_vars.items():
        missing = {"dimensions": " ".join(map(str, values.dims))}
        if "caption" in values.attrs and {"prompt", "condition"} <= set(values.dims):
            missing |= _CHANGE
        values.attrs = missing | dict(known_attrs.get(str(variable), {})) | values.attrs
    subject = {"question": question.value, "topic": topic}
    result.attrs = {"analysis": analysis, "method_version": 1} | result.attrs | subject
    return result


def as_current(result: xr.Dataset) -> xr.Dataset:
    """Return a caller's result up to date, since they may have opened its file with xarray."""
    return up_to_date("", result)


def up_to_date_manifest(manifest: Mapping[str, Any]) -> Manifest:
    """Return a manifest with the keys and the settings that were added after it was written."""
    current = _with_defaults(deepcopy(manifest), _LATER_MANIFEST_KEYS)
    if "prompt_set" not in current:
        current["prompt_set"] = _prompt_set(current["settings"])
    if "contents" not in current:
        _describe_chunks(current)
    if "study" not in current:
        current["study"], current["own_prompts"] = _as_given(current), _own_additions(current)
    for name, identity in current["identity"]["results"].items():
        identity.setdefault("method_version", 1)
        identity.setdefault("backend", current["settings"]["backend"])
        if "join" in identity:
            identity.setdefault("fill_examples", False)
        if name == "top_heads" and "patching.site" in identity:
            identity.setdefault("patching.n_random", 3)
            identity.setdefault("patching.sizes", None)
        # Its cells are as they were, and `up_to_date` fits its trends to them again.
        if "protocol.lengths" in identity and identity["method_version"] == 1:
            identity["method_version"] = 2
    return cast(Manifest, current)


def _as_given(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the study of a run that recorded its settings only together with their defaults."""
    study = deepcopy(manifest["settings"])
    for name in _SECTIONS - {*study["analyses"], *manifest["expected_results"]}:
        study.pop(name, None)
    for (*sections, key), default in _MEANS_MORE_IF_GIVEN.items():
        table = study.get(sections[0], {}) if sections else study
        if table.get(key) == default:
            del table[key]
    # Windows have a BOS only where it is given, and short answers the study's controls.
    if study["text"] or set(study["analyses"]) <= {"audit", "cache", "precision"}:
        study["bos"] = manifest["settings"]["bos"]
    answers = manifest["identity"]["results"].get("answers", {})
    if "other_filler" in answers.get("answers' controls", ()):
        study["controls"] = manifest["settings"]["controls"]
    return study


def _own_additions(manifest: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Draw again the additions that a run did not store, if its chunks' digests agree with them."""
    chunks = [chunk for chunk in manifest["contents"].values() if chunk["task"] in _ON_ADDITIONS]
    if not chunks or manifest["settings"]["prompts"] or manifest["settings"]["task"]:
        return {}
    problems = examples_and_problems("addition", max(chunk["stop"] for chunk in chunks), 2, 0)[1]
    records = [problem.as_record() for problem in problems]
    for record in records:
        record.pop("reasoning", None)
    values = [list(record.values()) for record in records]
    if any(digest(values[chunk["start"] : chunk["stop"]]) != chunk["prompts"] for chunk in chunks):
        return {}
    return {chunk["task"]: records for chunk in chunks}


def _prompt_set(settings: Mapping[str, Any]) -> str:
    """Name the prompts or the text of a run that recorded only its settings."""
    if source := settings["prompts"] or settings["text"]:
        # A data set on the hub looks like a folder within another, but has no file's ending.
        could_be_on_hub = source.count("/") == 1 and source[0].isalnum() and not Path(source).suffix
        return source if could_be_on_hub else PureWindowsPath(source).name
    if list(settings["analyses"]) == ["audit"]:
        return _EMBEDDED_TEXT
    if task := settings["task"]:
        seed = f" (seed {settings['task_seed']})" if settings["task_seed"] else ""
        return f"generated {task} problems of difficulty {settings['difficulty']}{seed}"
    return "sinklens's model-written maths problems"


def _with_windows(ablations: xr.Dataset) -> xr.Dataset:
    """Store the sliding windows as data. 0.3 had them only in the names of its conditions."""
    names = np.atleast_1d(ablations.get("condition", [])).tolist()
    prefix, n_keys = "window_first_", int(ablations.attrs.get("sliding_window", 0))
    firsts = {name: int(name.removeprefix(prefix)) for name in names if name.startswith(prefix)}
    if not firsts:
        return ablations
    sizes = {name: (n_keys, first) for name, first in firsts.items()}
    sizes["window_control"] = (n_keys + max(firsts.values()), 0)
    windows = {
        name: [{"kind": "keep_window", "n_keys": size, "first": first, "heads": None}]
        for name, (size, first) in sizes.items()
    }
    return ablations.assign_attrs(interventions=json.dumps(windows))


def _describe_chunks(manifest: dict[str, Any]) -> None:
    """Describe the chunks of 0.1 well enough to merge them.

    Each was stamped with the whole run's identity. No result has one, so such a run cannot grow.
    """
    run = digest(manifest["identity"])
    unknown = {"task": "", "start": 0, "stop": 0, "prompts": "", "tokens": ""}
    manifest["contents"] = {
        name: unknown | {"results": manifest["expected_results"], "stamp": f"{run} {name}"}
        for name in manifest["chunks"]
    }
    manifest["identity"]["results"], manifest["merged"] = {}, []


def is_older_page(start: bytes, kind: str) -> bool:
    """Whether a file that starts so is an earlier release's report, index or comparison."""
    return all(mark in start for mark in _PAGE_MARKS[kind])


def _with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(given)
    for key, default in defaults.items():
        if key not in filled:
            filled[key] = deepcopy(default)
        elif isinstance(default, dict) and isinstance(filled[key], dict):
            filled[key] = _with_defaults(filled[key], default)
    return filled


def _is_of_views(result: xr.Dataset) -> bool:
    """Whether a user's function of a view gave this result, whatever its name."""
    all_captioned = all("caption" in values.attrs for values in result.data_vars.values())
    return all_captioned and result.attrs.get("token_scope") == "question"


def _with_readers(decoded: xr.Dataset) -> xr.Dataset:
    """Rename the dimension that 0.3 called `method`."""
    decoded = decoded.rename({"method": "reader"}).copy()
    for values in decoded.data_vars.values():
        if "dimensions" in values.attrs:
            values.attrs["dimensions"] = values.attrs["dimensions"].replace("method", "reader")
    return decoded


def _with_one_view(attention: xr.Dataset) -> xr.Dataset:
    """Join the first example's patterns and those of the later ones along `view_example`."""
    if "view_pattern" not in attention or "view_example" in attention.coords:
        return attention
    names = ["view_pattern", "view_token"]
    views = {}
    if "example" in attention.coords or "example" in attention.dims:
        for prompt in np.atleast_1d(attention["example"].values).tolist()[:1]:
            views[prompt] = attention[names]
    if "later_example" in attention.dims:
        later = attention[[f"later_{name}" for name in names]]
        later = later.rename({f"later_{name}": name for name in names})
        later = later.rename(later_query="view_query", later_key="view_key")
        for prompt in later["later_example"].values.tolist():
            views[prompt] = later.sel(later_example=prompt, drop=True)
    old_dims = ["view_query", "view_key", "later_example", "later_query", "later_key"]
    rest = attention.drop_dims(old_dims, errors="ignore")
    if not views:
        return rest
    numbered = [
        view.assign_coords({dim: range(view.sizes[dim]) for dim in ("view_query", "view_key")})
        for view in views.values()
    ]
    joined = xr.concat(
        numbered,
        xr.DataArray(list(views), dims="view_example"),
        data_vars="all",
        coords="minimal",
        compat="override",
        join="outer",
        fill_value={"view_token": ""},
    )
    return rest.assign(joined.data_vars)


def _with_texts(attention: xr.Dataset) -> xr.Dataset:
    """Add the prompts' texts, which 0.1 kept only as its examples' tokens. The rest stay empty."""
    if "text_tokens" in attention or "prompt" not in attention.dims:
        return attention
    prompts = attention["prompt"].values.tolist()
    before, filler, after = (np.full(len(prompts), "", object) for _ in range(3))
    has_tokens = "token" in attention and {"example", "condition"} <= set(attention.dims)
    for at, prompt in enumerate(attention["example"].values.tolist() if has_tokens else []):
        if prompt in prompts:
            example, row = attention.isel(example=at), prompts.index(prompt)
            tokens = example["token"].sel(condition="filled").values.tolist()
            start, stop = int(example["filler_start"]), int(example["filler_stop"])
            before[row], filler[row] = "".join(tokens[:start]), "".join(tokens[start:stop])
            after[row] = json.dumps(tokens[stop:])
    return attention.assign(
        text_before=("prompt", before),
        text_filler=("prompt", filler),
        text_tokens=("prompt", after),
    )


def _first_mlp_is_unmoved(mlp: xr.Dataset) -> bool:
    """Whether the filler leaves layer 0's MLP as it is, which 0.1 did not record."""
    if mlp.attrs.get("filler_tokens") == 0 or not {"layer", "condition"} <= set(mlp.dims):
        return False
    if 0 not in mlp["layer"] or not {"plain", "filled"} <= set(mlp["condition"].values):
        return False
    first = mlp[["near_zero", "l1", "l2"]].sel(layer=0).to_dataarray()
    change = first.sel(condition="filled", drop=True) - first.sel(condition="plain", drop=True)
    return bool(
        abs(change.mean([dim for dim in change.dims if dim != "variable"])).max() < _ROUNDING
    )
