"""The main paths on a pretend device, where a misplaced tensor fails as it would on a GPU.

To cover a new analysis, add a line to `CALLS`. For some cases alone, give words from their names:
`python -m tests.engine.test_devices sinks`.
"""

import subprocess
import sys
import traceback
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
import transformers as hf
import xarray as xr
from typer.testing import CliRunner

import sinklens as sl
from sinklens.analyses.audit.ablations import ablate
from sinklens.analyses.audit.survey import survey_sinks
from sinklens.cli import app
from sinklens.results.sink_audit import has_sink
from tests.engine import pretend_device
from tests.tiny import save_tiny, save_with_sink, tokenizer_of

DEVICE = pretend_device.NAME
HALVED = sl.Condition("halved", hooks=[("blocks.1.attn.hook_v", lambda v, hook: v / 2)])
PROMPTS = [sl.Prompt("What is 2 + 3?", "5"), sl.Prompt("Half of 24?", "12")]
QUIZ = sl.Prompt("Which is even?", choices=("3", "8"), correct=1)


def traced(model, pairs):
    # A random model has no sinks, so a token is taken for one.
    with patch("sinklens.analyses.trace.survey.Survey.new_sinks", lambda *_: [(1, 1)]):
        return sl.trace_sinks(model, pairs[:1])


def sums(model):
    problems = sl.make_problems("table", 40)
    return sl.make_pairs(model, problems, sl.Filler(" .", 1), template="{question}{filler} =")


def audit(model, _):
    windows = sl.make_windows(model, n_tokens=64, limit=2)
    survey = survey_sinks(model, windows, seed=0)
    assert has_sink(survey)
    ablations = ablate(model, windows, survey, window=8, first=[1])
    return survey.assign({f"ablated {name}": values for name, values in ablations.items()})


def generate_in_window(model, pairs):
    # The windowed head is another in each layer.
    window = sl.keep_window(4, first=1, heads=[[True, False], [False, True]])
    return sl.measure_behaviour(model, pairs, controls=[window], arm=False, max_new_tokens=3)


def protocol(model, _):
    problems = sl.make_problems("table", 2)
    return sl.measure_protocol(model, problems, lengths=[1, 3], template="{question}{filler} =")


def own_analysis(view):
    return {"first": view.pattern[:, :, 0].mean(-1), "moved": (view.z - view.plain.z).norm()}


# Each takes a model and its pairs, and gives a Dataset.
CALLS = {
    "attention": partial(sl.measure_attention, controls=["position"]),
    "displacement": partial(sl.measure_displacement, controls=["position"]),
    "sinks": sl.measure_sinks,
    "mlp": partial(sl.measure_mlp, arm=True),
    "outputs": sl.measure_outputs,
    "own": lambda model, pairs: sl.measure(model, pairs[:1], own_analysis, controls=[HALVED]),
    # Past 2,048 positions, TransformerLens makes its rotary tables anew.
    "sweep": lambda model, _: sl.measure_sweep(model, PROMPTS[:1], lengths=[2050]),
    "greedy": partial(sl.measure_behaviour, controls=["position"], arm=False, max_new_tokens=2),
    "sampled": partial(
        sl.measure_behaviour, controls=(), max_new_tokens=2, n_samples=2, temperature=1, top_p=0.9
    ),
    "window": generate_in_window,
    "exact": lambda model, pairs: sl.patch_heads(model, pairs[:1]),
    "attribution": lambda model, pairs: sl.patch_heads(model, pairs[:1], method="attribution"),
    "head set": lambda model, pairs: sl.patch_head_set(model, pairs[:1], [(1, 2)], "pattern"),
    "top heads": lambda model, pairs: sl.patch_top_heads(model, pairs, sizes=[2], n_random=1),
    "filler": lambda model, pairs: sl.patch_filler(model, pairs[:1], site=["resid", "kv", "mlp"]),
    "mean filler": lambda model, pairs: sl.patch_filler(model, pairs[:1], "mean", "kv"),
    "hiding": lambda model, pairs: sl.hide_filler(model, pairs[:1], [1]),
    "lens": lambda model, pairs: sl.measure_lens(model, pairs[:1]),
    "head scores": lambda model, pairs: sl.score_heads(model, pairs[:1], n_sequences=1),
    "choices": lambda model, _: sl.measure_choices(model, sl.make_pairs(model, [QUIZ])),
    "answers": lambda model, _: sl.measure_answers(model, sums(model)[:2], ["blind"]),
    "protocol": protocol,
    "decode": lambda model, _: sl.decode_filler(model, sums(model), [0], n_draws=2),
    "swap": lambda model, _: sl.swap_filler(model, sums(model)[:4]),
    "loss": lambda model, pairs: sl.measure_loss(model, pairs[:1], [sl.keep_window(4)]),
    "trace": traced,
    "audit": audit,
    "census": lambda model, _: sl.classify_heads(model, [1]),
    "relations": lambda model, _: sl.score_relations(model, layers=[1]),
}
_FEW = ["displacement", "greedy", "attribution"]
# A family, how it is loaded, and the calls that it gets.
MODELS = [
    ("llama", "resident", [name for name in CALLS if name != "audit"]),
    ("with_sink", "resident", ["audit"]),
    ("gemma3", "streamed", [*_FEW, "exact", "census"]),
    ("gemma2", "resident", ["outputs"]),
    ("gpt2", "resident", ["own", "greedy"]),
    ("pythia", "streamed", ["outputs"]),
    ("olmo2", "wrapped", [*_FEW, "own", "sinks", "mlp", "census", "window"]),
    ("gpt_oss", "resident", ["attention"]),
    ("qwen3_5_text", "resident", ["attention"]),
    ("gptj", "resident", ["attention"]),
]


@cache
def saved(root, family):
    if family == "with_sink":
        save_with_sink(root / family)
        return root / family
    changes = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
    if first := {"gemma3": "sliding_attention", "qwen3_5_text": "linear_attention"}.get(family):
        changes["layer_types"] = [first, "full_attention"]
    save_tiny(family, root / family, **changes)
    return root / family


@cache
def loaded(root, family, how, device):
    folder = saved(root, family)
    if how == "wrapped":
        own = hf.AutoModelForCausalLM.from_pretrained(folder).to(device)
        model = sl.wrap_model(own, tokenizer_of(family))
    else:
        model = sl.load_model(folder, device=device, on_demand=how == "streamed")
    assert torch.device(model.cfg.device).type == device
    # The check at load would answer a misplaced tensor by trying its slower way in.
    assert getattr(model, "has_own_attention", False) == (family == "gptj")
    return model, sl.make_pairs(model, PROMPTS, sl.Filler(" /", 4), instruction="Go.")


def call(family, how, name, root, device):
    return CALLS[name](*loaded(root, family, how, device))


def command(root, device):
    words = ["run", "--model", saved(root, "llama"), "--device", device, "--out", root / device]
    words += ["--limit", 1, "--filler-tokens", 3, "--instruction", "Go.", "--analyses", "attention"]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return sl.load_run(root / device)["attention"]


def check_that_mixing_fails():
    there, here = torch.tensor([0, 1], device=DEVICE), torch.arange(2)
    for mixed in (torch.add, lambda *both: torch.cat(both), torch.Tensor.__getitem__):
        with pytest.raises(RuntimeError, match="same device"):
            mixed(here, there)
    with pytest.raises(TypeError):
        there.numpy()
    assert (there[here] + here[1]).cpu().tolist() == [1, 2]


def check_that_reads_are_counted():
    there = torch.tensor([0, 1], device=DEVICE)
    for read in (
        there.tolist,
        there.cpu,
        there[0].item,
        there[0].__bool__,
        lambda: there[there > 0],
        lambda: torch.empty(2).copy_(there),
    ):
        pretend_device.reads.clear()
        read()
        assert len(pretend_device.reads) == 1, read


def check_reads_of_a_decoding_step(family, how, root):
    """Runs of 1 and 4 new tokens differ by three steps in each of plain, filled and ARM."""
    model, pairs = loaded(root, family, how, DEVICE)
    # A model on demand has to hold its weights in both runs, as describing it reads one of them.
    sl.measure_behaviour(model, pairs, controls=(), arm=False, max_new_tokens=1)
    sampling = {"n_samples": 3, "temperature": 1, "top_p": 0.9}
    for options in ({}, sampling):
        counts = []
        for n_new in (1, 4):
            pretend_device.reads.clear()
            result = sl.measure_behaviour(
                model, pairs, controls=(), arm=True, stop="Never.", max_new_tokens=n_new, **options
            )
            counts.append(len(pretend_device.reads))
        assert (result["n_tokens"].max(["prompt", "sample"]) == 4).all()
        assert 0 < counts[1] - counts[0] <= 2 * 3 * 3, counts
        # The longest read is of a token for each sequence, so no activation or logit was copied.
        assert max(pretend_device.reads) <= len(pairs) * sampling["n_samples"]


def main(words):
    cases = {
        f"{family} {how} {name}": partial(call, family, how, name)
        for family, how, names in MODELS
        for name in names
    } | {"command": command}
    on_device, n_failed = pretend_device.register(), 0
    with on_device:
        check_that_mixing_fails()
        check_that_reads_are_counted()
    with TemporaryDirectory() as root:
        for family, how in (("llama", "resident"), ("gemma3", "streamed"), ("olmo2", "wrapped")):
            if not words or "reads" in words:
                with on_device:
                    check_reads_of_a_decoding_step(family, how, Path(root))
        for name, case in cases.items():
            if words and not any(word in name for word in words):
                continue
            try:
                expected = case(Path(root), "cpu")
                with on_device:
                    found = case(Path(root), DEVICE)
                xr.testing.assert_allclose(found, expected, atol=2e-4, rtol=2e-3)
            except Exception:
                n_failed += 1
                print(f"Failed: {name}\n{traceback.format_exc()}", flush=True)
    return n_failed


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no devices in Python")
def test_the_main_paths_give_the_cpus_numbers_on_another_device():
    words = [sys.executable, "-m", "tests.engine.test_devices"]
    result = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
