"""A report's settings, by experiment and in a reader's words, and the model's name."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import xarray as xr

from sinklens.results.built import PREFIX
from sinklens.results.experiment import EXAMPLE, experiment_of
from sinklens.results.lookup import Results, is_result_of, is_users
from sinklens.results.provenance import PROMPT_DIGESTS
from sinklens.results.wording import condition_label, ranges

Rows = dict[str, str]

_OF_THE_MODEL = {
    "model": "Model",
    "revision": "Revision",
    "adapter": "Adapter",
    "architecture": "Architecture",
    "n_layers": "Layers",
    "n_heads": "Heads per layer",
    "dtype": "Precision",
    "device": "Device",
    "tf32": "TF32 arithmetic",
    "weights": "Weights",
    "user_hooks": "Hooks of your own",
    "server": "Server",
    "server_model": "Served model",
    "server_tokenizer": "The server's tokenizer",
    "versions": "Versions",
}
_OF_AN_EXPERIMENT = {
    "prompt_set": "Source",
    "text_read": "Text read",
    "window_tokens": "Tokens in a window",
    "filler": "Filler",
    "place": "Filler's place",
    "filler_repeats": "The filler repeats",
    "other_filler": "Other filler, as a control",
    "instruction": "Instruction",
    "template": "Template",
    "chat_template": "In the model's chat format",
    "chat_options": "Options of the chat format",
    "earlier_turns": "Earlier turns",
    "thinking": "Thinking block",
    "assistant_opening": "The reply starts with",
    "examples": "Solved examples",
    "fill_examples": "Filler in the examples too",
    "bos": "Starts with a BOS token",
    "join": "Filler and prompt joined",
}
_LABELS = {
    **_OF_THE_MODEL,
    **_OF_AN_EXPERIMENT,
    "arm": "ARM",
    "n_prompts": "Prompts",
    "n_problems": "Unmatched problems",
    "token_scope": "Tokens measured",
    "own_conditions": "Further conditions",
    "own_fillers": "Further fillers",
    "rotated": "Choices asked in every rotation",
    "seed_of_decoding": "Seed",
    "sequence_seed": "Seed",
    "n_sequences": "Random sequences",
    "n_scored_prompts": "Plain prompts",
    "labelled_by": "Head types from",
    "min_pairs": "Fewest pairs of a relation",
    "absorb_ratio": "Threshold for absorbing",
    "avoid_ratio": "Threshold for avoiding",
    "sink_threshold": "Attention that makes a sink",
    "control_position": "Position of the control token",
    "sliding_window": "Tokens in the sliding window",
    "first_mlp": "The first MLP",
    "recent_keys": "Recent tokens kept",
    "first_keys": "First tokens kept",
    "first_tokens": "First tokens kept",
    "tolerance": "Rise in perplexity allowed",
    "least_recall": "Least recall allowed",
    "choosing_windows": "Windows that chose the plan",
    "calibration_windows": "Windows for calibration",
    "context_tokens": "Context that sizes are for",
    "whole_bytes": "Bytes of the whole cache",
    "plan_bytes": "Bytes of the plan's cache",
    "long_tokens": "Tokens in a longer window",
    "n_sink_tokens": "Sink tokens",
    "unrounded": "Matrices left unrounded",
    "why_no_mean": "No mean ablation, because",
    "why_no_kv": "No rounding of the cache, because",
}
_VALUES = {
    "place": {
        "before": "at the start",
        "between": "before the question",
        "after": "after the question",
    },
    "weights": {"unprocessed": "as stored: not folded or centred"},
    "revision": {"local": "a local folder"},
    "join": {"text": "as text, then tokenised"},
    "token_scope": {"question": "those after the filler"},
    "space": {"hook_z": "each head's output, before the output projection"},
}
_NEVER_LISTED = (
    *("analysis", "question", "topic", "method_version", "interventions", PROMPT_DIGESTS, EXAMPLE),
    # Other rows say what these do.
    *("main_filler", "main_place", "own_prompts", "filler_tokens", "filler_length"),
    *("unused_chat_template", "tokens_added", "float16_loss_change"),
)
# These rows would be read as true of a whole experiment, unless they named their topics.
_OF_SOME_TOPICS = ("Controls", "Seed", "Tokens measured")
_LISTED_IF_SET = ("why_no_mean", "why_no_kv", "unrounded", "float16_overflow", "float16_note")
_OF_GENERATION = ("max_new_tokens", "n_samples", "temperature", "top_p", "seed")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class StudyFile:
    """A study file, the command that runs it, and what else it takes to repeat a run."""

    name: str
    text: str
    command: str
    notes: Sequence[str]


def short_name(model: str) -> str:
    """Return the last part of a Hub id or of a path. Windows's rules take either kind of slash."""
    return model if model.startswith(PREFIX) else PureWindowsPath(model).name or model


def heading_name(model: str) -> str:
    """Return a Hub id whole, but a local folder by name: its path is of no use to a reader."""
    is_hub_id = _HUB_ID.fullmatch(model) and not Path(model).is_dir()
    return model if is_hub_id else short_name(model)


def controls_of(result: xr.Dataset) -> list[str]:
    """Return the controls measured, whether they have their own dimension or are conditions."""
    if is_result_of(result, "reasoning"):
        return []
    if "control" in result.dims:
        return result["control"].values.tolist()
    conditions = result["condition"].values.tolist() if "condition" in result.dims else []
    return [name for name in conditions if name not in ("plain", "filled", "arm")]


def grouped_rows(
    results: Results, rows_by_result: Mapping[str, Mapping[str, str]], extra: Mapping[str, object]
) -> dict[str, Rows]:
    """Put the results' rows under the headings of the model and of each experiment."""
    of_model = list(_OF_THE_MODEL.values())
    first = [*of_model, *_OF_AN_EXPERIMENT.values()]

    def merged(names: Sequence[str], is_of_model: bool) -> Rows:
        by_label: dict[str, dict[str, str]] = {label: {} for label in first}
        for name in names:
            for label, value in rows_by_result[name].items():
                if (label in of_model) == is_of_model:
                    by_label.setdefault(label, {})[name] = value
        return {
            label: _merge(results, values, label in _OF_SOME_TOPICS and len(values) < len(names))
            for label, values in by_label.items()
            if values
        }

    experiments = [experiment_of(result) for result in results.values()]
    groups = {"The model": merged(list(results), is_of_model=True)}
    # The experiment of most results comes first.
    for experiment, _ in Counter(experiments).most_common():
        names = [name for name, its in zip(results, experiments, strict=True) if its == experiment]
        heading = f"On {experiment.describe()}"
        if heading in groups:
            heading += f" (experiment {len(groups)})"
        topics = dict.fromkeys(_topic(results[name]) for name in names)
        groups[heading] = {"Used for": ", ".join(topics)} | merged(names, is_of_model=False)
    if extra:
        groups["Further settings"] = {_label(name): _text(value) for name, value in extra.items()}
    return groups


def _topic(result: xr.Dataset) -> str:
    return result.attrs["analysis"] if is_users(result) else result.attrs["topic"]


def provenance_rows(
    result: xr.Dataset, unlisted: Collection[str] = (), labels: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return a row for each of a result's attributes, and for what it was measured on.

    Args:
        result: Any result.
        unlisted: The attributes to leave out, such as those that a caption gives.
        labels: Labels for attributes whose names would not be understood.
    """
    rows, versions = {}, []
    has_generations = "max_new_tokens" in result.attrs
    skipped = {*_NEVER_LISTED, *unlisted, *(_OF_GENERATION if has_generations else ())}
    for name, value in result.attrs.items():
        if name in skipped or (name in _LISTED_IF_SET and not value):
            continue
        if name.endswith("_version"):
            versions.append(f"{name.removesuffix('_version')} {value}")
        else:
            rows[(labels or {}).get(name, _label(name))] = _in_words(name, value)
    if "prompt" in result.dims:
        rows[f"{experiment_of(result).sample.capitalize()}s"] = f"{result.sizes['prompt']:,}"
    if "place" in result.dims:
        places = result["place"].values.tolist()
        # The protocol's "before" is just before the question, and not at the prompt's start.
        if is_result_of(result, "protocol"):
            places = ["between" if place == "before" else place for place in places]
        rows[_LABELS["place"]] = "; ".join(_in_words("place", place) for place in places)
    if "layer" in result.dims:
        rows["Layers measured"] = ranges(result["layer"].values.tolist())
    # The conditions of a window are ablations or caches, which their own figures name.
    if "window_tokens" not in result.attrs and (controls := controls_of(result)):
        rows["Controls"] = _text([condition_label(name) for name in controls])
    if has_generations:
        rows["Generation"] = _decoding(result.attrs)
    if versions:
        rows["Versions"] = _text(versions)
    return rows


def _decoding(attrs: Mapping[str, object]) -> str:
    sampled = "{n_samples} sampled at temperature {temperature}, top-p {top_p}, seed {seed}"
    method = sampled.format_map(attrs) if attrs.get("temperature") else "greedy"
    return f"{method}, up to {attrs['max_new_tokens']} tokens"


def _merge(results: Results, values: dict[str, str], names_topics: bool) -> str:
    """Give a row's value by result. Where they differ, each follows the topics it holds for."""
    if len(set(values.values())) == 1 and not names_topics:
        return next(iter(values.values()))
    topics = {name: _topic(results[name]) for name in values}
    n_values = Counter(topic for topic, _ in {(topics[name], values[name]) for name in values})
    sharing: dict[str, dict[str, None]] = {}
    for name, topic in topics.items():
        title = topic if n_values[topic] == 1 else f"{topic} ({name.replace('_', ' ')})"
        sharing.setdefault(values[name], {})[title] = None
    return "\n".join(f"{', '.join(titles)}: {value}" for value, titles in sharing.items())


def _in_words(name: str, value: object) -> str:
    text = _text(value)
    return _VALUES.get(name, {}).get(text, text)


def _label(name: str) -> str:
    return _LABELS.get(name, name[:1].upper() + name[1:].replace("_", " "))


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return "none" if value is None or str(value) == "" else str(value)
