"""What the pages of heads and prompts hold, read without a browser."""

import base64
import json
import re
import zlib

import numpy as np
import pytest
import xarray as xr

from sinklens.errors import SinklensError
from sinklens.report import figures
from sinklens.report.blocks import Options
from sinklens.report.head.page import head_pages
from sinklens.report.page import write_report
from sinklens.report.prompt.page import prompt_pages
from sinklens.report.viewer.patterns import stored_patterns
from sinklens.results.upgrade import as_current
from tests.report import claims_results as made
from tests.report.census_results import census_result
from tests.report.results import attention_result, displacement_result


def two_examples():
    """Prompt 1 has the patterns of prompt 0 with the heads reversed."""
    attention = attention_result().isel(example=[0, 0]).assign_coords(example=[0, 1])
    names = {"view_query": "later_query", "view_key": "later_key"}
    pattern = attention["view_pattern"]
    later = {
        "later_view_pattern": pattern.copy(data=pattern.values[:, :, ::-1]).rename(names),
        "later_view_token": attention["view_token"].rename(view_key="later_key"),
    }
    later = {name: each.expand_dims(later_example=[1]) for name, each in later.items()}
    return attention.assign(later).assign_coords(prompt=range(6))


def without_layer(result, layer):
    """As in a model whose layer has no attention pattern."""
    per_layer = {name: each for name, each in result.items() if "layer" in each.dims}
    return result.assign({name: x.where(x["layer"] != layer) for name, x in per_layer.items()})


def with_texts(result, question):
    texts = {"text_before": "Solve.", "text_filler": " / /", "text_tokens": json.dumps(question)}
    size = result.sizes["prompt"]
    return result.assign({name: ("prompt", np.full(size, x, object)) for name, x in texts.items()})


def data_of(results, budget=10**7, heads=None):
    markup = head_pages(results, Options(heads), budget)
    return json.loads(re.search('id="head-data">(.*?)</script>', markup)[1]), markup


def unpacked(packed):
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def page_of(markup, prompt):
    return re.search(f'<template data-prompt="{prompt}">(.*?)</template>', markup, re.S)[1]


@pytest.mark.parametrize("selection", [{"prompt": [1]}, {"prompt": 1}, {"prompt": [1, 0]}])
def test_a_selected_prompt_is_shown_or_refused(selection):
    attention = two_examples()
    figure = figures.attention_pattern(attention.sel(selection), 0, 0)
    np.testing.assert_allclose(figure.data[1].z[-1], attention["view_pattern"][1, 0, 3, -1])
    assert "head 0, prompt 1" in figures.head_view(attention.sel(selection), 0, 0).html
    first_only = attention.drop_dims("later_example")
    with pytest.raises(SinklensError, match=r"no attention patterns of prompt 1.*pairs\[1\]"):
        figures.head_view(first_only.sel(selection), 0, 0)


def test_the_first_patterns_are_not_taken_for_another_examples():
    attention = two_examples().drop_dims("later_example")
    attention["token"][1, :, 5] = " other"
    assert not stored_patterns(attention.sel(example=[1]))


def test_the_filler_is_found_after_a_folded_stretch():
    attention = attention_result()
    attention["view_token"][0, :12] = [" [2 tokens]", *attention["token"].values[0, 0, 2:13]]
    assert stored_patterns(attention)[0].runs()[1]["filler"] == [2, 4]


def test_a_capped_page_keeps_named_heads_then_the_most_affected():
    attention = attention_result()
    attention["filler_mass"][:, 2, 1], attention["filler_mass"][:, 1, 3] = 0, 1
    data, markup = data_of({"attention": attention}, 7000, [(2, 1)])
    assert {"2.1.0", "1.3.0"} <= set(data["drawings"]) and len(data["facts"]) == 3
    assert f"has {len(data['drawings'])} of the 12 sets of figures" in markup


def test_a_heads_effects_stand_beside_its_controls():
    attention = attention_result()
    attention["control_filler_mass"][:, :, 1, 2] = [0, 0.25, 0.5]
    data, _ = data_of({"attention": attention, "displacement": displacement_result(controls=False)})
    table = unpacked(data["facts"]["1"])["2"]["tables"][0]
    assert table["columns"][-1] == "Control: prose"
    assert (table["rows"][0][3:], table["rows"][2][3:]) == (["0%", "25%", "50%"], ["–"] * 3)


def test_any_variable_with_a_caption_is_listed():
    coords = {"prompt": [0, 1], "condition": ["plain", "filled"], "layer": [2], "head": [0, 1]}
    values = np.broadcast_to(np.reshape([0.1, 0.2, 0.5, 0.3], (2, 1, 2)), (2, 2, 1, 2))
    whole = xr.DataArray(values, coords, attrs={"caption": "Mine."})
    first = {"prompt": whole.isel(prompt=0, drop=True), "run": whole.isel(condition=0, drop=True)}
    variables = {"my_mass": whole, **{f"no_{name}": each for name, each in first.items()}}
    variables["score"] = first["run"].isel(prompt=0, drop=True)
    variables |= {"by_rank": whole.expand_dims(rank=2), "uncaptioned": whole.drop_attrs()}
    data, _ = data_of({"mine": as_current(xr.Dataset(variables, attrs={"analysis": "mine"}))})
    tables = {table["title"]: table for table in unpacked(data["facts"]["2"])["0"]["tables"]}

    by_condition = [
        ["plain", "0.10", "2 of 2"],
        ["filler", "0.50", "1 of 2"],
        ["change with the filler", "+0.40", "1 of 2"],
    ]
    assert {title: table["rows"] for title, table in tables.items()} == {
        "my mass": by_condition,
        "no prompt": by_condition,
        "no run": [["no run", "0.10", "2 of 2"]],
        "score": [["score", "0.10", "2 of 2"]],
    }
    assert tables["my mass"]["caption"].startswith("Mine. Means over prompts")


def test_a_layer_with_no_attention_has_no_figures_and_no_rank():
    results = {"attention": two_examples(), "displacement": displacement_result()}
    data, _ = data_of({name: without_layer(result, 0) for name, result in results.items()})
    assert (data["run"], data["drawable"]) == ([0, 1, 2], [1, 2]) and data["first"]["layer"]
    assert not any(key.startswith("0.") for key in data["drawings"])
    assert unpacked(data["facts"]["0"])["0"] == {"about": "", "tables": []}
    assert " of 8." in unpacked(data["facts"]["1"])["0"]["about"]
    assert "for the position shift alone" in unpacked(data["facts"]["1"])["0"]["about"]


def test_parts_of_characters_are_named():
    census = census_result()
    census["salient_target"][0, 0, 0, 0] = "о\ufffd\ufffd"
    table = unpacked(data_of({"census": census})[0]["mappings"]["0.0"])
    assert table["rows"][0][1] == "о⟨bytes⟩" and "part of a character" in table["caption"]


def test_a_prompt_has_its_filler_and_new_sinks_marked():
    sinks = with_texts(made.sinks_result(), list("abc<efgh"))
    markup = prompt_pages({"sinks": sinks}, None, 10**6)
    marked = 'Solve.<mark class="filler"> / /</mark>abc<mark class="sink">&lt;</mark>ef<mark'
    assert marked in page_of(markup, 0) and 'class="sink"' not in page_of(markup, 11)


def test_a_run_without_texts_falls_back_on_its_examples_and_its_prompts():
    rows = [{"question": f"Question {at}?", "choices": ["no", "yes"]} for at in range(6)]
    markup = prompt_pages({"attention": as_current(attention_result())}, rows, 10**6)
    assert '<mark class="filler"> / / / / /</mark>' in page_of(markup, 0)
    assert "Question 4?\nA. no\nB. yes" in page_of(markup, 4)


def test_many_long_prompts_are_capped_by_effect(tmp_path, monkeypatch):
    n_prompts, max_bytes = 200, 7_500_000
    monkeypatch.setattr("sinklens.report.page.MAX_BYTES", max_bytes)
    outputs = made.outputs_result().isel(prompt=np.full(n_prompts, 5))
    outputs = with_texts(outputs.assign_coords(prompt=range(n_prompts)), ["<&> é" * 1000])
    change = xr.DataArray(np.linspace(-5, 5, n_prompts), dims="prompt")
    outputs["answer_logprob"].loc[{"condition": "filled"}] = change - 9
    path = write_report(tmp_path / "report.html", outputs)
    page = path.read_text("utf-8")
    listed = re.findall(r'<td data-value="(\d+)"><a', page)
    assert path.stat().st_size <= max_bytes
    assert (listed[0], listed[-1]) == ("199", "0") and "100" not in listed
    assert f"holds {len(listed):,} of the 200 prompts" in page
