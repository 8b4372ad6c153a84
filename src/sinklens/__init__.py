"""See what meaningless tokens do inside a language model.

Names are imported on first use, so `import sinklens` loads no torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "analysis.attention": ["measure_attention"],
    "analysis.census.heads": ["classify_heads"],
    "analysis.census.relations": ["score_relations"],
    "analysis.patching.filler": ["hide_filler", "patch_filler"],
    "analysis.patching.heads": ["patch_heads"],
    "analysis.patching.sets": ["patch_head_set", "patch_top_heads"],
    "analysis.arm": ["Arm", "arm"],
    "analysis.behaviour": ["measure_behaviour"],
    "analysis.mlp": ["measure_mlp"],
    "analysis.outputs": ["measure_outputs"],
    "analysis.sinks": ["measure_sinks"],
    "analysis.sweeps": ["measure_sweep"],
    "results.new_sinks": ["list_new_sinks"],
    "results.paired": ["compare_conditions"],
    "results.verdicts": ["judge_claims"],
    "analysis.responses": ["classify_responses"],
    "prompts.relations": ["Relation", "read_relations"],
    "results.labels": ["apply_labels", "label_agreement", "write_label_sheet"],
    "analysis.displacement": ["measure_displacement"],
    "errors": ["SinklensError", "SinklensWarning"],
    "models.loading": ["load_model"],
    "prompts.fillers": ["Filler"],
    "prompts.pairs": ["CONTROLS", "Pair", "make_pairs"],
    "prompts.prompt": ["Prompt"],
    "prompts.reading": ["read_prompts"],
    "report": ["figures"],
    "report.page": ["write_report"],
    "results.runs": ["load_run"],
    "results.summary": ["summarize"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name == "figures":
        return import_module("sinklens.report.figures")
    if name in _HOME_OF:
        return getattr(import_module(f"sinklens.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module 'sinklens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
