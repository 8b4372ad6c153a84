"""Templates, examples, earlier turns and joined text, against strings tokenised by transformers."""

import dataclasses
import warnings

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import sinklens as sl
from sinklens.analyses.base.conditions import POSITION
from sinklens.prompts.tokens import token_texts
from tests.prompts.test_pairs import MODELS, TEXT, model_with
from tests.tiny import CHAT_TEMPLATE, tokenizer_of

CHAT, RAW = MODELS
GAS = sl.Prompt("Which is a gas?", choices=("iron", "neon"), correct=1)
DOTS = sl.Filler(" .", 2)


def written(model, prompt, filler=DOTS, **options):
    (pair,) = sl.make_pairs(model, [prompt], filler, **options)
    return model.tokenizer.decode(pair.filled_ids)


def encoded(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"template": "Q: {question}\n{choices}{filler}Answer:"},
            "<|bos|>Q: Which is a gas?\nA. iron\nB. neon\n . .Answer:",
        ),
        ({"template": "{filler}{question}", "bos": False}, " . .Which is a gas?\nA. iron\nB. neon"),
        (
            {"template": "<|bos|>{instruction} {{}} {x}{filler}{question}", "instruction": "Go."},
            "<|bos|>Go. {{}} {x} . .Which is a gas?\nA. iron\nB. neon",
        ),
        (
            {"template": "{question}{filler}?", "chat_template": True},
            "<|bos|><|turn|>user\nWhich is a gas?\nA. iron\nB. neon . .?<|end|>\n"
            "<|turn|>assistant\n",
        ),
        (
            {"instruction": None, "bos": False, "assistant_opening": "Hm{filler} So:"},
            "<|turn|>user\nWhich is a gas?\nA. iron\nB. neon<|end|>\n<|turn|>assistant\nHm . . So:",
        ),
        (
            {"instruction": "Go.", "chat_template": False},
            "<|bos|>Go.\n . .Which is a gas?\nA. iron\nB. neon\nAnswer:",
        ),
        (
            {"template": "Q: {question}\n{filler}A:", "examples": [sl.Prompt("1+1?", "2")]},
            "<|bos|>Q: 1+1?\nA: 2\n\nQ: Which is a gas?\nA. iron\nB. neon\n . .A:",
        ),
    ],
)
def test_what_the_model_sees(options, expected):
    assert written(CHAT, GAS, **options) == expected


@given(before=TEXT | st.just(""), after=TEXT, question=TEXT.filter(str.strip), first=st.booleans())
def test_each_side_is_tokenised_whole(before, after, question, first):
    assume("\\n" not in before + after)  # A template with a typed line break is refused.
    sides = [before + "{question}", after] if first else [before, "{question}" + after]
    with warnings.catch_warnings(action="ignore"):
        (pair,) = sl.make_pairs(RAW, [question], template="{filler}".join(sides), bos=False)
    expected = [encoded(RAW, side.replace("{question}", question)) for side in sides]
    assert [list(pair.prefix), list(pair.question)] == expected


def test_a_question_stays_text_and_the_templates_own_tokens_do_not():
    question = "Is {filler} <|end|> {choices}?"
    (pair,) = sl.make_pairs(RAW, [question], template="<|turn|>{question}<|end|>{filler}A")
    assert RAW.tokenizer.decode(pair.prefix) == f"<|bos|><|turn|>{question}<|end|>"
    assert [index for index in pair.plain_ids if index < 3] == [0, 1, 2]


def test_examples_and_earlier_turns_are_the_chat_templates_own(real):
    model = real("smollm2")
    prompt = sl.Prompt("And twice that?", history=[("user", "3+3?"), ("assistant", "6")])
    (pair,) = sl.make_pairs(
        model,
        [prompt],
        instruction="Be brief.",
        history=[{"role": "system", "content": "You add."}],
        examples=[sl.Prompt("1+1?", "2")],
    )
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    texts = ["Be brief.\n\nYou add.", "1+1?", "2", "3+3?", "6", "And twice that?"]
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    expected = model.tokenizer.apply_chat_template(turns, add_generation_prompt=True)
    assert pair.plain_ids == expected["input_ids"]


def chat_with(template):
    tokenizer = tokenizer_of("llama")
    tokenizer.chat_template = template
    return model_with(tokenizer)


def test_options_reach_the_chat_template():
    model = chat_with(CHAT_TEMPLATE + "{% if enable_thinking is false %}No thought.{% endif %}")
    assert written(model, "Why?", chat_options={"enable_thinking": False}).endswith("No thought.")
    with pytest.warns(sl.SinklensWarning, match="never reads thinking_budget"):
        written(model, "Why?", chat_options={"thinking_budget": 0})


def test_a_filler_that_the_chat_template_would_trim_is_kept_with_a_warning():
    model = chat_with(CHAT_TEMPLATE.replace("m.content", "m.content | trim"))
    with pytest.warns(sl.SinklensWarning, match="trims 5 of the filler's 5 characters"):
        assert "\n" * 6 + "Why?" in written(model, "Why?", sl.Filler("\n", 5))
    with pytest.raises(sl.SinklensError, match="would not see them"):
        written(model, "Why?", sl.Filler("\n", 5), join="text")
    with warnings.catch_warnings(action="error"):
        written(model, "Why?")
        options = {"template": "{question}{filler}So?", "chat_template": True}
        written(model, "Why?", sl.Filler("\n", 5), **options)


def test_joined_text_is_tokenised_as_one_string(real):
    model, slashes = real("gpt2"), " ".join("/" * 55)
    options = {"template": "Box it.{filler}{question}", "join": "text", "bos": False}
    (pair,) = sl.make_pairs(model, ["Find x."], sl.Filler(slashes), **options)
    assert pair.filled_ids == encoded(model, f"Box it.{slashes}Find x.")
    assert pair.plain_ids == encoded(model, "Box it.Find x.")
    position, hidden = pair.ids("position"), POSITION.mask(pair).hidden[0].keys
    assert position[: hidden.start] + position[hidden.stop :] == pair.plain_ids
    assert len(position) == len(pair.filled_ids)
    for analysis in (sl.measure_attention, sl.measure_sinks, sl.patch_heads, sl.patch_filler):
        with pytest.raises(sl.SinklensError, match="do not align"):
            analysis(model, [pair])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{filler}?"}, "needs {question} once"),
        ({"template": "{question}"}, "stands 0 times"),
        ({"template": "{question}{filler}?", "assistant_opening": "{filler}A"}, "stands 2 times"),
        ({"template": "{question}{filler}"}, "No token follows the filler"),
        ({"template": "{question}{filler}?", "place": "after"}, "Leave place out"),
        ({"chat_options": {"a": 1}}, "not in use"),
        ({"examples": [sl.Prompt("How?")]}, "needs an answer"),
        ({"history": ["Hello"]}, "Write a turn"),
        ({"join": "strings"}, "Unknown join"),
        ({"filler": sl.Filler(ids=[600])}, "ids end at 511"),
        ({"filler": sl.Filler("\\n")}, "backslash"),
        ({"template": "{question}\\n{filler}A:"}, "backslash"),
        ({"template": "{question}{filler}A:", "instruction": "Go."}, "no {instruction}"),
        ({"template": "{question}{options}{filler}A:"}, "no placeholder"),
        ({"examples": [sl.Prompt("Why?", "So.")]}, "also an example"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(sl.SinklensError, match=message):
        sl.make_pairs(RAW, ["Why?"], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filler": sl.Filler("<|end|>")}, r"ids=\[2\]"),
        ({"template": "{question}{filler}A: "}, "ends in a space"),
    ],
)
def test_likely_slips_are_warned_of(options, message):
    with pytest.warns(sl.SinklensWarning, match=message):
        sl.make_pairs(RAW, ["Why?"], **options)


def test_latex_in_a_template_is_no_slip():
    assert "\\neq" in written(RAW, "Why?", template="{question}{filler} \\text{choice} \\neq")


def test_a_prompt_that_is_an_example_is_left_out():
    other_choices = dataclasses.replace(GAS, choices=("salt", "argon"))
    with pytest.warns(sl.SinklensWarning, match="1 of the prompts are left out"):
        pairs = sl.make_pairs(RAW, ["Why?", GAS, other_choices], examples=[GAS])
    assert [pair.index for pair in pairs] == [0, 2]


def test_fillers_by_ids_by_counting_and_by_the_question(real):
    tokenizer = real("gpt2").tokenizer
    eos = sl.Filler(ids=[50256, 13], n_tokens=3)
    assert eos.ids(tokenizer) == (50256, 13, 50256)
    assert dataclasses.replace(eos, n_tokens=1).ids(tokenizer) == (50256,)
    assert tokenizer.decode(sl.Filler(kind="count", n_tokens=4).ids(tokenizer)) == " 1 2 3 4"
    pairs = sl.make_pairs(RAW, ["Why?", "How many?"], sl.Filler(kind="question"))
    for pair in pairs:
        assert RAW.tokenizer.decode(pair.fillers["filled"]) == f"\n{pair.prompt.question}\n"
        assert {len(pair.ids(name)) for name in sl.CONTROLS} == {len(pair.filled_ids)}


def test_the_prose_control_of_a_prose_filler_is_other_prose():
    (pair,) = sl.make_pairs(RAW, ["Why?"], sl.Filler(kind="prose"))
    assert len(pair.fillers["prose"]) == 55 and pair.fillers["prose"] != pair.fillers["filled"]


def test_random_filler_leaves_out_reserved_tokens():
    tokenizer = tokenizer_of("gemma3")
    tokenizer.add_tokens(["<unused7>", "<tool_call>", "       "])
    drawn = set(sl.Filler(kind="random", n_tokens=20_000).ids(tokenizer))
    assert [index in drawn for index in (512, 513, 514)] == [False, False, True]


@pytest.mark.parametrize("answer", ["42", "\\frac{1}{2}", "(3, \\pi)", "-5", "x^{2}"])
def test_the_gold_answer_has_the_tokens_of_its_whole_sentence(real, answer):
    model = real("gpt2")
    (pair,) = sl.make_pairs(model, [sl.Prompt("Why?", answer)])
    lead_in, scored = pair.answer.lead_in, pair.answer.scored
    assert [*lead_in, *scored] == encoded(model, f" The answer is \\boxed{{{answer}}}")
    assert answer + "}" in model.tokenizer.decode(scored)
    assert answer + "}" not in model.tokenizer.decode(scored[1:])


@pytest.mark.parametrize(("ending", "letter"), [("Answer:", " B"), ("Answer:\n", "B")])
def test_a_choice_is_scored_as_the_letter_that_follows_the_template(real, ending, letter):
    (pair,) = sl.make_pairs(real("gpt2"), [GAS], template="{question}{filler}" + ending)
    assert (pair.answer.lead_in, list(pair.answer.scored)) == ((), encoded(real("gpt2"), letter))


def test_a_pair_shows_its_tokens(real):
    options = {"template": "{question}\n{filler}A:", "bos": False}
    (pair,) = sl.make_pairs(real("gpt2"), ["Why 漢?"], sl.Filler(" /", 9), **options)
    assert "filled: 17 tokens\n  Why| \\xe6|\\xbc|\\xa2|?|\\n⟦ / ×9⟧A|:\n" in str(pair)
    assert repr(pair) == "<Pair 0: 'Why 漢?\\n' ⟦ / ×9⟧ 'A:'>"
    assert "⟦1220 ×9⟧" in pair.show(["filled"], ids=True)


def test_sentencepiece_tokens_keep_their_space_and_show_their_bytes():
    import tokenizers
    import transformers

    vocabulary = {"▁a": 0, "<0xE6>": 1}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = [tokenizers.decoders.Metaspace(), tokenizers.decoders.ByteFallback()]
    core.decoder = tokenizers.decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    assert token_texts(tokenizer, [0, 1]) == [" a", "\\xe6"]
