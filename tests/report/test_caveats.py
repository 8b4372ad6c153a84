"""Results that would mislead or break a report if it took them as they come."""

import pytest
import xarray as xr

from sinklens.errors import SinklensError, SinklensWarning
from sinklens.report import figures
from sinklens.report.page import write_report
from sinklens.report.selections import with_dimensions
from sinklens.results.upgrade import as_current
from tests.report.census_results import census_result, relations_result
from tests.report.patching_results import heads_result, swap_result
from tests.report.results import attention_result, displacement_result, findings


@pytest.mark.parametrize("controls", [["position"], ["position", "prose"]])
def test_the_baseline_is_not_its_own_control(controls):
    shift = displacement_result().sel(control=controls).assign_attrs(baseline="position")
    assert "position shift" not in " ".join(findings(shift, census_result()))
    for figure in (
        figures.by_layer(shift, "relative_norm"),
        figures.affine_error(shift),
        figures.displacement_by_type(census_result(), shift),
    ):
        names = {trace.name for trace in figure.data}
        assert "position shift" not in names and ("prose" in names) == ("prose" in controls)


def test_findings_say_when_the_filler_is_last_or_absent():
    assert "the answer cue" in findings(attention_result().assign_attrs(place="after"))[0]
    empty = [r.assign_attrs(filler_tokens=0) for r in (attention_result(), displacement_result())]
    caveat, *rest = findings(*empty, census_result())
    assert caveat.startswith("No tokens were added") and findings(census_result())[0] in rest
    assert "fille" not in " ".join(rest)


@pytest.mark.parametrize(
    "make", [attention_result, displacement_result, relations_result, heads_result, swap_result]
)
def test_a_scalar_selection_equals_one_by_list(make):
    result = as_current(make())
    if "prompt" in result.dims:
        result = result.assign_coords(prompt=range(result.sizes["prompt"]))
    for dimension in {"prompt", "layer", "head", "control", "site"} & set(result.dims):
        restored = with_dimensions(result.isel({dimension: 0}))
        for name, variable in result.isel({dimension: [0]}).data_vars.items():
            xr.testing.assert_identical(restored[name].transpose(*variable.dims), variable)


def test_an_averaged_result_is_refused(tmp_path):
    with pytest.raises(SinklensError, match="lost its prompt dimension"):
        write_report(
            tmp_path / "report.html", as_current(attention_result()).mean("prompt", keep_attrs=True)
        )


def test_results_of_different_fillers_are_flagged(tmp_path):
    other = heads_result(filler="9 tokens of prose")
    with pytest.warns(SinklensWarning, match="differ in their filler"):
        path = write_report(tmp_path / "report.html", swap_result(), other)
    assert "differ in their filler" in path.read_text("utf-8")
