"""What decides each result of a run: its settings, its prompts and the weights."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sinklens.analyses.base.declaration import ResultSpec
from sinklens.digests import digest, file_digest
from sinklens.models.checkpoints.source import Source
from sinklens.prompts.pairs import Pair
from sinklens.prompts.reasoning import REASONING
from sinklens.study.planning.parts import StudyParts
from sinklens.study.settings.study import Layout, Study
from sinklens.study.settings.user_code import identity_of


def result_identity(
    study: Study, parts: StudyParts, analysis_name: str, spec: ResultSpec
) -> dict[str, Any]:
    """Return all that decides a result's numbers, which is every setting that is not set aside."""
    analysis = parts.analyses[analysis_name]
    identity = study.deciding() | {"controls": [control.name for control in parts.controls]}
    identity |= study.model_dump(mode="json", include=set(analysis.study_keys))
    ignored = {*spec.ignores, *(Layout.model_fields if "prompts" in spec.ignores else ())}
    identity = {key: value for key, value in identity.items() if key not in ignored}
    for key, value in parts.settings[analysis_name].deciding().items():
        if key not in spec.ignores:
            identity[f"{analysis_name}.{key}"] = value
    identity[f"options.{analysis_name}"] = study.model_dump(mode="json")["options"].get(
        analysis_name, {}
    )
    files = [parts.analysis_files[analysis_name]] if analysis_name in parts.analysis_files else []
    if "controls" not in spec.ignores:
        files += parts.control_files
    return identity | identity_of(files) | {"method_version": spec.method_version}


def prompts_digest(pairs: Sequence[Pair]) -> str:
    return digest([list(deciding_record(pair).values()) for pair in pairs])


def deciding_record(pair: Pair) -> dict[str, Any]:
    """Return a pair's prompt as JSON values. Its reasoning counts only where the model sees it."""
    record = pair.prompt.as_record()
    if pair.settings.get("filler") != REASONING:
        record.pop("reasoning", None)
    return record


def tokens_digest(pairs: Sequence[Pair]) -> str:
    return digest(
        [
            (pair.prefix, pair.question, dict(pair.fillers), pair.answer_inputs, *pair.prefix_parts)
            for pair in pairs
        ]
    )


def weights_identity(source: Source, files: Sequence[str]) -> dict[str, str]:
    """Return the hub commit, or a hash of every byte of these files. No path is part of it."""
    cached = re.search(
        r"models--[^/]+/snapshots/([0-9a-f]{40})$", source.folder.resolve().as_posix()
    )
    if commit := source.commit or (cached and cached[1]):
        return {"commit": commit}
    return {name: file_digest(source.folder / name) for name in ("config.json", *files)}


def same_weights(stored: Mapping[str, str], given: Mapping[str, str]) -> bool:
    """Compare the files that both name, since two studies may read different shards."""
    common = stored.keys() & given.keys()
    # A study that only asks a server reads no weights at all.
    overlap = common - {"config.json"} or common in (stored.keys(), given.keys())
    return bool(overlap) and all(stored[key] == given[key] for key in common)
