"""Every figure of a report, for a notebook. All but `head_view` return a Plotly figure."""

from sinklens.report.attention.profiles import compare_profiles, profile
from sinklens.report.displacement.decomposition import affine_error, terms
from sinklens.report.displacement.plane import displacement_plane
from sinklens.report.lines import by_layer
from sinklens.report.maps import head_map
from sinklens.report.viewer.patterns import attention_pattern
from sinklens.report.viewer.section import head_view

__all__ = [
    "affine_error",
    "attention_pattern",
    "by_layer",
    "compare_profiles",
    "displacement_plane",
    "head_map",
    "head_view",
    "profile",
    "terms",
]
