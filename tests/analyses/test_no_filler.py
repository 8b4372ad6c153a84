"""A result with no filler has the plain run and the user's conditions, and nothing of a filler."""

import numpy as np
import pytest
import xarray as xr

import sinklens as sl
from sinklens.errors import Undefined
from sinklens.results.controls import by_condition
from sinklens.results.upgrade import as_current

pytestmark = pytest.mark.filterwarnings("error::sinklens.SinklensWarning")

WINDOW = sl.keep_window(3, name="short")
TEMPLATE = "{question}\n{choices}{filler}\nAnswer:"
PROMPTS = [
    sl.Prompt("What is 2 + 3?", choices=["5", "6"], correct=0),
    sl.Prompt("What is 12 - 4?", choices=["9", "8"], correct=1),
]


def norm(view):
    return view.resid.norm()


# Each call, with its further arguments and a variable that describes the model itself.
CALLS = {
    "measure": ({}, "norm"),
    "measure_answers": ({}, "answer_logprob"),
    "measure_attention": ({}, "first_token_mass"),
    "measure_behaviour": ({"max_new_tokens": 2, "noise_seeds": 2, "arm": True}, "generated_ids"),
    "measure_choices": ({"noise_seeds": 2, "arm": True}, "choice_logprob"),
    "measure_lens": ({}, "entropy"),
    "measure_loss": ({}, "loss"),
    "measure_mlp": ({"arm": True}, "histogram"),
    "measure_outputs": ({"arm": True}, "answer_logprob"),
    "measure_sinks": ({}, "peak_position"),
}


def pairs_of(model, n_tokens):
    return sl.make_pairs(model, PROMPTS, sl.Filler(n_tokens=n_tokens), template=TEMPLATE)


def runs_of(result):
    return [name for dim in ("condition", "control") for name in result.indexes.get(dim, ())]


def words_of_a_filler(result):
    names = [*result.variables, *result.attrs, *runs_of(result)]
    return {name for name in names if "fille" in name or name in ("place", "position", "prose")}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_the_plain_run_and_the_users_conditions(llama, name):
    options, variable = CALLS[name]
    functions = [norm] if name == "measure" else []
    result, with_filler = (
        getattr(sl, name)(
            llama.model, pairs_of(llama.model, n_tokens), *functions, controls=controls, **options
        )
        for n_tokens, controls in ((0, [*sl.CONTROLS, WINDOW]), (2, [WINDOW]))
    )
    runs = ["plain", "short", "arm"] if "arm" in options else ["plain", "short"]
    assert runs_of(result) == runs and result.attrs["filler_tokens"] == 0
    assert words_of_a_filler(result.drop_vars("position", errors="ignore")) == {"filler_tokens"}
    expected = by_condition(with_filler, variable).sel(condition=runs)
    xr.testing.assert_allclose(by_condition(result, variable), expected, atol=1e-4)
    xr.testing.assert_identical(as_current(result), result)


def test_what_compares_runs_needs_a_second_run(llama):
    windows = sl.make_windows(llama.model, n_tokens=12, limit=2)
    alone, compared = (sl.measure_sinks(llama.model, windows, controls=c) for c in ([], [WINDOW]))
    assert "n_new_sinks" not in alone and "n_new_sinks" in compared
    assert list(sl.list_new_sinks(alone)) == list(sl.list_new_sinks(compared))
    assert sl.compare_conditions(alone, "sink_rate").empty
    moved = sl.measure_displacement(llama.model, windows, controls=[WINDOW])
    assert set(moved) == {"control_relative_norm", "control_cosine"}
    assert (moved["control_relative_norm"] > 0).all()
    trace = sl.trace_sinks(llama.model, windows)
    assert runs_of(trace) == ["plain"] and "sink" not in trace.dims and "n_sinks" not in trace
    assert trace["first_token_neuron"].min() >= 0 and sl.summarize(trace).empty
    assert len(sl.figures.sinks_by_position(trace).data) > 0
    with pytest.warns(sl.SinklensWarning, match="no new sinks"):
        sl.trace_sinks(llama.model, llama.pairs[:1])


def test_a_conditions_own_filler_is_measured(llama):
    dots = sl.Condition("dots", sl.Filler(n_tokens=2))
    result = sl.measure_attention(llama.model, pairs_of(llama.model, 0), controls=[dots])
    expected = sl.measure_attention(llama.model, pairs_of(llama.model, 2))
    np.testing.assert_allclose(
        result["control_filler_mass"].sel(control="dots"), expected["filler_mass"], atol=1e-6
    )
    assert set(sl.compare_conditions(result, "first_token_mass")["condition"]) == {"dots"}
    assert len(sl.figures.attention_pattern(result, 0, 0).data) == 1
    assert {line.name for line in sl.figures.profile(result).data} == {"plain"}


@pytest.mark.parametrize(
    "name",
    [
        *("measure_displacement", "patch_heads", "patch_filler", "hide_filler"),
        *("swap_filler", "decode_filler"),
    ],
)
def test_an_analysis_of_the_filler_alone_is_undefined(llama, name):
    with pytest.raises(Undefined, match=r"filler.*(one token|length)"):
        getattr(sl, name)(llama.model, pairs_of(llama.model, 0))


def test_a_result_that_was_stored_with_a_filled_run_reads_as_a_new_one(llama):
    stored = sl.measure_sinks(llama.model, pairs_of(llama.model, 2), controls=["prose", WINDOW])
    for values in stored.data_vars.values():
        values.attrs = {key: text for key, text in values.attrs.items() if "needs" not in key}
    read = as_current(stored.assign_attrs(filler_tokens=0))
    new = sl.measure_sinks(llama.model, pairs_of(llama.model, 0), controls=[WINDOW])
    assert set(read.variables) == set(new.variables) and runs_of(read) == runs_of(new)


def test_a_study_stores_nothing_of_a_filler(cli, llama, tmp_path, no_report):
    flags = ["--analyses", "displacement,sinks", "--filler-tokens", 0, "--limit", 1]
    assert cli("run", "--model", llama.folder, *flags, "--out", tmp_path).exit_code == 0
    assert set(sl.load_run(tmp_path)) == {"sinks"}
    stored = xr.load_dataset(tmp_path / "sinks.nc")
    assert words_of_a_filler(stored) == {"filler_tokens"}
    assert "fille" not in (tmp_path / "summary.csv").read_text()
