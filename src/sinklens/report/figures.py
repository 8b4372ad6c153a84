"""Every figure of a report, for a notebook. All but `head_view` return a Plotly figure."""

from sinklens.report.charts import by_layer, head_map
from sinklens.report.topics.answers import protocol_curves
from sinklens.report.topics.attention import compare_profiles, profile
from sinklens.report.topics.audit import ablation_bars, window_bars
from sinklens.report.topics.behaviour import (
    accuracy,
    accuracy_change,
    answer_logprob_change,
    output_kl,
    pass_at_k,
)
from sinklens.report.topics.census import type_bars, type_map
from sinklens.report.topics.choices import letter_shares
from sinklens.report.topics.decoding import decoding_map
from sinklens.report.topics.displacement import affine_error, displacement_plane, terms
from sinklens.report.topics.mlp import mlp_change, mlp_histogram
from sinklens.report.topics.patches import (
    attribution_scatter,
    filler_curves,
    patching_map,
    top_k_curve,
)
from sinklens.report.topics.relations import relation_map, relation_scores
from sinklens.report.topics.responses import response_map, stability_map
from sinklens.report.topics.sinks import peak_activation, sinks_by_layer
from sinklens.report.topics.swaps import swap_rates
from sinklens.report.topics.sweep import dose_response, revision_response
from sinklens.report.topics.trace import sink_norms, sinks_by_position
from sinklens.report.topics.types_and_filler import displacement_by_type, type_by_response
from sinklens.report.viewer.notebook import head_view
from sinklens.report.viewer.patterns import attention_pattern

__all__ = [
    "ablation_bars",
    "accuracy",
    "accuracy_change",
    "affine_error",
    "answer_logprob_change",
    "attention_pattern",
    "attribution_scatter",
    "by_layer",
    "compare_profiles",
    "decoding_map",
    "displacement_by_type",
    "displacement_plane",
    "dose_response",
    "filler_curves",
    "head_map",
    "head_view",
    "letter_shares",
    "mlp_change",
    "mlp_histogram",
    "output_kl",
    "pass_at_k",
    "patching_map",
    "peak_activation",
    "profile",
    "protocol_curves",
    "relation_map",
    "relation_scores",
    "response_map",
    "revision_response",
    "sink_norms",
    "sinks_by_layer",
    "sinks_by_position",
    "stability_map",
    "swap_rates",
    "terms",
    "top_k_curve",
    "type_bars",
    "type_by_response",
    "type_map",
    "window_bars",
]
