"""What is said of a plan for precision, on results whose numbers are set by hand."""

from math import expm1, nan

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.report.topics.precision import PRECISION
from sinklens.results.findings.precision import findings
from sinklens.results.variables import Question

PATHS = ["self_attn.o_proj", "mlp.down_proj"]
MODULES = [f"model.layers.{layer}.{path}" for layer in (0, 1) for path in PATHS]
CONDITIONS = ["plain", "rounded", "planned", "random", "sinks_exact", "first_exact"]
# Each scheme's skipped modules, and the nats that it adds under each condition.
COSTLY = {
    "w8a8-static": ([1, 2], [0, 0.8, 0.04, 0.6, 0.1, nan]),
    "w8a8-token": ([2], [0, 0.07, 0.03, 0.06, nan, nan]),
    "fp8": ([1], [0, 0.06, 0.02, 0.05, nan, nan]),
    "kv8": ([], [0, 0.01, nan, nan, nan, 0.005]),
    "kv4": ([], [0, 0.5, nan, nan, nan, 0.04]),
}
FREE = ([], [0, 0.01, 0.01, nan, 0.01, nan])


def plan_result(schemes=COSTLY, largest=16_376.0, **attrs):
    skipped, added = zip(*schemes.values(), strict=True)
    sensitivity = np.tile([1e-5, 0.5, 0.1, 0.0], (len(schemes), 1))
    return xr.Dataset(
        {
            "loss": (("prompt", "scheme", "condition"), np.arange(2, 5)[:, None, None] + added),
            "skipped": (("scheme", "module"), [np.isin(range(4), skip) for skip in skipped]),
            "sensitivity": (("scheme", "module"), sensitivity),
            "sensitivity_without_sinks": ("module", [1e-5, 0.01, 0.09, 0.0]),
            "module_layer": ("module", [0, 0, 1, 1]),
            "module_path": ("module", PATHS * 2),
            "n_weights": ("module", [10, 40, 10, 40]),
            "peak": ("module", [2.0, 2500, 60, 9]),
            "peak_without_sinks": ("module", [2.0, 12, 60, 9]),
            "peak_token": ("module", ["a", "<img src=x>", " 12", "b"]),
            "peak_position": ("module", [5, 0, 7, 3]),
            "peak_channel": ("module", [1, 7, 3, 2]),
            "peak_is_sink": ("module", [False, True, False, False]),
            "sink_neuron_layer": ("rank", [0, 1]),
            "sink_neuron": ("rank", [7, 3]),
            "float16_peak": ("tensor", [40.0, largest]),
        },
        {
            "prompt": range(3),
            "scheme": list(schemes),
            "condition": CONDITIONS,
            "module": MODULES,
            "tensor": ["small: output", "large: output"],
        },
        {
            "analysis": "precision",
            "question": Question.PRECISION.value,
            "topic": "Precision",
            "method_version": 1,
            "model": "by-hand",
            "architecture": "LlamaForCausalLM",
            "window_tokens": 128,
            "filler_tokens": 0,
            "tolerance": 0.05,
            "first_tokens": 4,
            "calibration_windows": 2,
            "n_sink_tokens": 5,
            "unrounded": "",
            "why_no_kv": "",
            "float16_pass": "finite",
            "float16_overflow": "",
            "float16_loss_change": 0.001,
            "float16_note": "",
        }
        | attrs,
    )


def found(*args, **changes):
    said = findings({"precision": plan_result(*args, **changes)})
    return {finding.key.removeprefix("precision_"): finding for finding in said}


def blocks(*args, **changes):
    shown = PRECISION.blocks({"precision": plan_result(*args, **changes)}, None)
    return {getattr(block, "title", "note"): block for block in shown}


def test_the_scheme_that_leaves_the_fewest_weights_exact_is_taken():
    said = found()
    scheme, static = said["scheme"], said["w8a8-static"]
    assert "Take w8a8-token" in scheme.note and "10% of the linear weights" in scheme.note
    assert scheme.estimate.mean == pytest.approx(expm1(0.03))
    rises = [static.estimate.mean, *(control.estimate.mean for control in static.controls)]
    assert rises == pytest.approx(np.expm1([0.8, 0.04, 0.6]))
    assert said["cause"].verdict == "yes" and "88%" in said["cause"].note
    assert [said["kv8"].verdict, said["kv4"].verdict] == ["not needed", "yes"]
    assert said["float16"].verdict == "no" and "4.0 times" in said["float16"].note
    assert sum(finding.is_headline for finding in said.values()) == 5
    assert sum("same windows" in finding.note for finding in said.values()) == 1


def test_a_tie_goes_to_static_scales():
    note = found(COSTLY | {"w8a8-token": FREE, "fp8": FREE})["scheme"].note
    assert "Take fp8" in note and "take w8a8-token, with nothing skipped" in note


def test_with_nothing_to_skip_there_is_no_cause_to_give():
    schemes = COSTLY | dict.fromkeys(["w8a8-static", "w8a8-token", "fp8"], FREE)
    said = found(schemes)
    assert "Take w8a8-static" in said["scheme"].note
    assert "Nothing needs skipping" in said["scheme"].note
    assert "cause" not in said and "The costly modules" not in blocks(schemes)


def test_a_plan_that_skips_everything_is_no_scheme():
    everything = (range(4), [0, 0.8, 0, 0, 0.7, nan])
    said = found(COSTLY | dict.fromkeys(["w8a8-static", "w8a8-token", "fp8"], everything))
    assert [said["scheme"].verdict, said["cause"].verdict] == ["none", "no"]


def test_without_a_sink_nothing_is_blamed_on_one():
    cause = found(n_sink_tokens=0)["cause"]
    assert cause.verdict == "no" and not cause.estimate.is_measured
    assert blocks(n_sink_tokens=0)["The costly modules"].columns[-1] == "Channel"


def test_the_real_pass_says_whether_float16_overflows():
    attrs = {"float16_pass": "overflows", "float16_overflow": "small: output"}
    overflow = found(largest=9e4, **attrs)["float16"]
    assert overflow.verdict == "yes" and overflow.estimate.mean == 9e4
    assert "is in “large: output”" in overflow.note and "first in “small: output”" in overflow.note
    harmless = found(largest=9e4)["float16"]
    assert harmless.verdict == "no" and "times" not in harmless.note


def test_without_a_float16_pass_there_is_no_verdict():
    plan = plan_result(float16_pass="not run", float16_note="Why not.").isel(tensor=[])
    assert str(findings({"precision": plan})[-1]) == "Does float16 overflow? Undecided. Why not."
    titles = [block.title for block in PRECISION.blocks({"precision": plan}, None)]
    assert "The largest tensors in float16" not in titles


def test_what_was_not_tried_is_named():
    schemes = {name: COSTLY[name] for name in list(COSTLY)[:3]}
    changes = {"why_no_kv": "it has no cache", "unrounded": "mlp.experts"}
    said = found(schemes, **changes)
    assert "kv4" not in said and "unknown: mlp.experts" in said["scheme"].note
    shown = PRECISION.blocks({"precision": plan_result(schemes, **changes)}, None)
    assert any("it has no cache" in getattr(block, "text", "") for block in shown)


def test_only_a_channel_of_the_mlps_last_module_is_a_neuron():
    down, attention = blocks()["The costly modules"].rows
    assert down[:3] == [MODULES[1], "w8a8-static, fp8", "2,500"]
    assert down[6:] == ["yes", "12", "yes", '<a href="#sink-neurons">yes</a>']
    assert attention[5:] == [3, "no", "60", "no", "no"]


def test_a_map_has_each_module_in_its_cell():
    (cells,) = blocks()["Peaks by layer and module"].figure.data
    assert list(cells.y) == PATHS
    assert 10**cells.z == pytest.approx(np.array([[2, 60], [2500, 9]]))


def test_a_plan_alone_makes_a_report_whose_tokens_stay_text(tmp_path):
    page = sl.write_report(tmp_path / "plan.html", plan_result()).read_text()
    for text in ("Low precision in by-hand", 'id="sink-neurons"', "oneshot", "&lt;img·src=x&gt;"):
        assert text in page
