"""Filler against reasoning, against greedy decoding in plain transformers."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sinklens as sl
from sinklens.analyses.answers import gives_answer
from sinklens.prompts.reasoning import before_answer, cuts_of, with_mistake
from sinklens.prompts.tokens import storable

TEMPLATE = "Question: {question}{filler}\nAnswer:"
REASONING = sl.Filler(kind="reasoning")
SHOT = sl.Prompt("What is 1 + 1 + 1?", "3", reasoning="1 + 1 = 2. 2 + 1 = 3.")
PROMPTS = [
    sl.Prompt(
        "Sam has 2 pens, buys 7 and loses 4. How many?", "5", reasoning="2 + 7 = 9. 9 - 4 = 5."
    ),
    sl.Prompt("What is 4 + 4?", "8", reasoning="Add them up."),
    sl.Prompt(
        "What is 2 * 2 * 2 * 2?", "16", reasoning="2 * 2 = 4.\n4 * 2 = 8.\n8 * 2 = 16, so done."
    ),
]
SHOWN = "Question: What is 1 + 1 + 1? 1 + 1 = 2. 2 + 1 = 3.\nAnswer: 3\n\n"


def text_of(pair, condition):
    return pair.tokenizer.decode(pair.ids(condition), skip_special_tokens=True)


def test_the_examples_show_their_reasoning_in_every_run(llama):
    pair, *_ = sl.make_pairs(llama.model, PROMPTS, REASONING, template=TEMPLATE, examples=[SHOT])
    asked = f"{SHOWN}Question: {PROMPTS[0].question}"
    assert text_of(pair, "filled") == f"{asked} 2 + 7 = 9. 9 - 4 = 5.\nAnswer:"
    assert text_of(pair, "plain") == f"{asked}\nAnswer:"
    assert len(pair.fillers["other_filler"]) == len(pair.fillers["filled"])


@pytest.mark.parametrize(
    ("header", "reply"),
    [
        ("", "Add them up.\nAnswer:"),
        (
            "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}",
            "<think>\nAdd them up.\n</think>\n\nAnswer:",
        ),
        ("<think>\n{# </think> #}", "<think>\nAdd them up.\n</think>\n\nAnswer:"),
    ],
)
def test_a_chat_model_reasons_in_its_reply_and_within_its_tags(llama, header, reply):
    template = (
        "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
        f"{{% if add_generation_prompt %}}[assistant]\n{header}{{% endif %}}"
    )
    options = {"chat_template": True, "chat_options": {"chat_template": template}}
    (pair,) = sl.make_pairs(llama.model, PROMPTS[1:2], REASONING, **options)
    assert text_of(pair, "filled").endswith(f"What is 4 + 4?\n[assistant]\n{reply}")


def test_a_worked_answer_gives_the_reasoning_and_a_bare_example(llama):
    worked = sl.Prompt("How many?", "He has 2*3=<<2*3=6>>6 eggs.\nSo 6.\n#### 6")
    assert worked.reasoning == "He has 2*3=6 eggs.\nSo 6."
    (pair,) = sl.make_pairs(
        llama.model, PROMPTS[:1], REASONING, template=TEMPLATE, examples=[worked]
    )
    assert text_of(pair, "plain").startswith(f"Question: How many? {worked.reasoning}\nAnswer: 6\n")


@pytest.mark.parametrize("task", ["addition", "arithmetic", "equations", "facts"])
def test_every_generated_step_is_true_and_the_last_gives_the_answer(task):
    for problem in sl.make_problems(task, 20, difficulty=3):
        equations = re.findall(r"(\d+(?: [-+*] \d+)+) = (\d+)\.", problem.reasoning)
        assert all(eval(left) == int(right) for left, right in equations)
        assert equations[-1][1] == problem.answer


@pytest.mark.parametrize(
    ("reasoning", "answer", "expected"),
    [
        ("2 + 7 = 9. 9 - 4 = 5.", "5", "2 + 7 = 9."),
        ("It costs 1.5 each.\n2 cost 3. So it is 3.", "3", "It costs 1.5 each."),
        ("1. Take 500.\n2. Double it to 1,000.", "1000", "1. Take 500."),
        ("Half of 30 is 15.5 or so.", "15", None),
    ],
)
def test_the_cut_before_the_answer(reasoning, answer, expected):
    assert before_answer(reasoning, answer) == expected


@given(st.text("0123456789 .,=\nab", max_size=30), st.integers(0, 9))
def test_cuts_are_starts_and_a_mistake_changes_one_digit(reasoning, seed):
    assert all(reasoning.startswith(cut) and cut != reasoning for cut in cuts_of(reasoning))
    if mistake := with_mistake(reasoning, "4", str(seed)):
        assert mistake[1] != "4"
        assert sum(old != new for old, new in zip(reasoning, mistake[0], strict=False)) == 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(" 5", True), (" 5.", True), (" 5 pens", True), (" 55", False), (" 5.5", False), ("", False)],
)
def test_a_reply_gives_the_answer_only_if_it_ends_it(reply, expected):
    assert gives_answer(reply, ["5"]) == expected


def greedy(tiny, ids, n_tokens):
    tokens = torch.tensor([ids])
    new = tiny.reference.generate(tokens, max_new_tokens=n_tokens, do_sample=False)[0, len(ids) :]
    return tiny.model.tokenizer.decode(new)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_each_version_gets_the_reply_that_transformers_gives(tiny, backend):
    model = sl.load_model(tiny.folder, device="cpu", backend=backend)
    result = sl.measure_reasoning(model, PROMPTS, examples=[SHOT], template=TEMPLATE, batch_size=7)
    pairs = sl.make_pairs(model, PROMPTS, REASONING, template=TEMPLATE, examples=[SHOT])
    n_tokens = max(len(pair.answer.scored) for pair in pairs) + 2
    for row, pair in enumerate(pairs):
        for prefix in ("", "cut_"):
            table = result[[f"{prefix}{name}" for name in ("version", "reply", "correct")]]
            for version, reply, *_ in table.isel(prompt=row).to_dataframe().dropna().values:
                ids = model.tokenizer.encode(version, add_special_tokens=False)
                expected = greedy(tiny, [*pair.prefix, *ids, *pair.question], n_tokens)
                assert reply == storable(expected.partition("\n")[0].strip())

    versions = result["version"].isel(prompt=0).to_series()
    assert re.fullmatch(r" 2 \+ 7 = 9\. 9 - 4 = [^5]\.", versions["mistake"])
    assert versions["dots"] == " ." * len(pairs[0].fillers["filled"])
    assert (versions["other"], versions["before_answer"]) == (" Add them up.", " 2 + 7 = 9.")
    assert result["cut_correct"].sel(padding="none").count("cut").values.tolist() == [1, 0, 2]
    assert np.isnan(result["correct"].sel(prompt=1, condition=["mistake", "before_answer"])).all()


def test_a_models_own_reasoning_is_stored_and_what_is_cut_off_is_left_out(
    llama, cli, tmp_path, monkeypatch, no_report
):
    prompts = [sl.Prompt(prompt.question, prompt.answer) for prompt in PROMPTS]
    pairs = sl.make_pairs(llama.model, prompts, sl.Filler(kind="reasoning", n_tokens=0))
    cut_off = sl.measure_reasoning(llama.model, prompts, max_new_tokens=4)
    assert cut_off["is_cut_off"].all() and cut_off["correct"].isnull().all()
    # A random model never ends, so the first prompt's fourth token is made to end a text.
    stop = llama.reference.generate(torch.tensor([pairs[0].prefix]), max_new_tokens=4)[0, -1].item()
    monkeypatch.setattr("sinklens.analyses.reasoning.writing.stop_tokens", lambda model: {stop})
    (file := tmp_path / "sums.jsonl").write_text(
        "".join(json.dumps(p.as_record()) + "\n" for p in prompts)
    )
    flags = ["--model", llama.folder, "--prompts", file, "--set", "reasoning.max_new_tokens=4"]
    ran = cli("run", "reasoning", *flags, "--out", tmp_path / "run")
    assert ran.exit_code == 0 and "Skipping answers" in ran.output, ran.output
    result = sl.load_run(tmp_path / "run")["reasoning"]
    assert not result["is_cut_off"][0] and result["correct"].sel(condition="whole").notnull()[0]
    assert result["reasoning"][0].item() == greedy(llama, pairs[0].prefix, 3).rstrip()
    stored = sl.read_prompts(tmp_path / "run" / "reasoning.jsonl")
    assert stored[0].reasoning == result["reasoning"][0].item().strip()


def test_reasoning_that_cannot_be_a_filler_is_refused(llama):
    with pytest.raises(sl.SinklensError, match="has no reasoning"):
        sl.make_pairs(llama.model, [sl.Prompt("Why?", "1")], REASONING)
    with pytest.raises(sl.SinklensError, match="as long as it is written"):
        sl.Filler(kind="reasoning", n_tokens=55)
    with pytest.raises(sl.SinklensError, match="before the question"):
        sl.measure_reasoning(llama.model, PROMPTS, template="{filler} {question}\nAnswer:")


def test_wrong_reasoning_of_the_models_own_is_followed_to_its_own_conclusion(llama, monkeypatch):
    def copies_the_last_number(model, pairs, *_):
        fillers = [model.tokenizer.decode(pair.fillers["filled"]) for pair in pairs]
        return [(" " + ["0", *re.findall(r"\d+", text)][-1], True) for text in fillers]

    def writes_or_copies(model, pairs, *_):
        if pairs[0].fillers["filled"]:
            return copies_the_last_number(model, pairs)
        return [(" First 8. Then 4.", True), (" First 1. Then 4.", True), (" So 7.", True)]

    monkeypatch.setattr("sinklens.analyses.reasoning.own.write", writes_or_copies)
    monkeypatch.setattr("sinklens.analyses.reasoning.analysis.write", copies_the_last_number)
    prompts = [sl.Prompt(f"Sum {at}?", answer) for at, answer in enumerate("847")]
    result = sl.measure_reasoning(llama.model, prompts, template=TEMPLATE)
    assert result["conclusion"].values.tolist() == ["4", "4", "7"]
    assert result["donor"].values.tolist() == [2, 2, 1]
    assert result["follows_donor"].sel(condition="other").values.tolist() == [1, 1, 1]
    assert result["version"].sel(prompt=0, condition="before_answer") == " First 8."
