"""A researcher's own template, through every analysis and from the command line."""

import json

import numpy as np
import pytest
import torch

import sinklens as sl
from tests.conftest import QUESTIONS
from tests.tiny import save_tiny

SHAPES = {
    "nothing before the filler": {"template": "{filler}{question}", "bos": False},
    "one token after it": {"template": "{question}{filler}:"},
    "joined as text": {"template": "Go.{filler}{question}", "join": "text"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_outputs_and_generations_equal_transformers(tiny, shape):
    pairs = sl.make_pairs(tiny.model, QUESTIONS, sl.Filler("/ ", 6), **SHAPES[shape])
    outputs = sl.measure_outputs(tiny.model, pairs)
    answers = sl.measure_behaviour(tiny.model, pairs, arm=None, max_new_tokens=1)
    for pair in pairs:
        for name in ("plain", "filled"):
            ids, scored = [*pair.ids(name), *pair.answer_inputs], list(pair.answer.scored)
            with torch.no_grad():
                logprobs = tiny.reference(torch.tensor([ids])).logits[0].log_softmax(-1)
            expected = logprobs[-len(scored) :][range(len(scored)), scored].sum().item()
            cell = {"prompt": pair.index, "condition": name}
            ours = outputs["answer_logprob"].sel(cell).item()
            assert ours == pytest.approx(expected, abs=1e-3)
            first = logprobs[len(pair.ids(name)) - 1].argmax()
            assert answers["generated_ids"].sel(cell).item() == first


@pytest.mark.parametrize(
    "flags",
    [
        ["--template", "{filler}{question}", "--no-bos", "--filler-ids", "2", "--filler-tokens", 4],
        ["--template", "{question}\n{choices}{filler}Answer:", "--filler-kind", "question"],
    ],
)
@pytest.mark.slow
def test_every_analysis_takes_a_template(cli, llama, tmp_path, flags, no_report):
    rows = [
        {"question": each.question, "choices": ["no", "yes"], "answer": "B"} for each in QUESTIONS
    ]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    small = [
        "behaviour.max_new_tokens=2",
        "sweep.lengths=[3]",
        "limit=2",
        "patching.hide=true",
        "patching.limit=1",
        "layers=[1]",
    ]
    result = cli(
        *("run", "--model", llama.folder, "--prompts", tmp_path / "q.jsonl", "--analyses", "all"),
        *(f"--set={each}" for each in small),
        *(*flags, "--out", tmp_path / "run"),
    )
    assert result.exit_code == 0, result.output
    run = sl.load_run(tmp_path / "run")
    assert run["attention"].attrs["template"] == flags[1]
    assert np.isfinite(run["patching"]["kl"]).all()
    assert "B. yes" in sl.write_report(tmp_path / "page.html", run["behaviour"]).read_text()


def test_the_tokens_command_needs_no_weights(cli, tmp_path):
    save_tiny("llama", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "shots.csv").write_text("question,answer\n1+1,2\n2+2,4\n")
    flags = ["--examples", tmp_path / "shots.csv", "--shots", 1, "--turn", "system=Add."]
    flags += ["--assistant-opening", "{filler}So", "--instruction", "", "--controls", "position"]
    result = cli("tokens", "--model", tmp_path, *flags, "--index", 1)
    text = result.output.replace("|", "")
    assert "Prompt 1\n" in text and "position: " in text and "prose: " not in text
    assert "system\\nAdd.<end>\\n<turn>user\\n1+1<end>\\n<turn>assistant\\nSo 2<end>" in text
    assert "assistant\\n⟦ / ×55⟧So\n" in text and "2+2" not in text


def test_a_gold_answer_past_the_vocabulary_is_refused(tmp_path):
    save_tiny("llama", tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    model.tokenizer.add_tokens([f"word{n}" for n in range(20)])
    pairs = sl.make_pairs(model, [sl.Prompt("Why?", "word19")])
    for analysis in (sl.measure_outputs, sl.patch_heads):
        with pytest.raises(sl.SinklensError, match=r"gold answer .* vocabulary"):
            analysis(model, pairs)
