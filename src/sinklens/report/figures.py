"""Every figure of a report, for a notebook. All but `head_view` return a Plotly figure."""

from sinklens.report.attention.profiles import compare_profiles, profile
from sinklens.report.behaviour.plots import (
    accuracy,
    accuracy_change,
    answer_logprob_change,
    output_kl,
    pass_at_k,
)
from sinklens.report.census.bars import type_bars
from sinklens.report.census.crossings import displacement_by_type, type_by_response
from sinklens.report.census.relations import relation_map, relation_scores
from sinklens.report.census.responses import response_map, stability_map
from sinklens.report.census.types import type_map
from sinklens.report.displacement.decomposition import affine_error, terms
from sinklens.report.displacement.plane import displacement_plane
from sinklens.report.lines import by_layer
from sinklens.report.maps import head_map
from sinklens.report.mlp.plots import mlp_change, mlp_histogram
from sinklens.report.patching.plots import (
    attribution_scatter,
    filler_curves,
    patching_map,
    top_k_curve,
)
from sinklens.report.sinks.plots import peak_activation, sinks_by_layer
from sinklens.report.sweep.plots import dose_response, revision_response
from sinklens.report.viewer.patterns import attention_pattern
from sinklens.report.viewer.section import head_view

__all__ = [
    "accuracy",
    "accuracy_change",
    "affine_error",
    "answer_logprob_change",
    "attention_pattern",
    "attribution_scatter",
    "by_layer",
    "compare_profiles",
    "displacement_by_type",
    "displacement_plane",
    "dose_response",
    "filler_curves",
    "head_map",
    "head_view",
    "mlp_change",
    "mlp_histogram",
    "output_kl",
    "pass_at_k",
    "patching_map",
    "peak_activation",
    "profile",
    "relation_map",
    "relation_scores",
    "response_map",
    "revision_response",
    "sinks_by_layer",
    "stability_map",
    "terms",
    "top_k_curve",
    "type_bars",
    "type_by_response",
    "type_map",
]
