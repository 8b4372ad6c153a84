"""Stop strings and a generation's text, locally and on a stand-in for a server."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers as hf

import sinklens as sl
from sinklens.analyses import behaviour
from sinklens.engine import generation
from sinklens.engine.stopping import Stopping

OPTIONS = {"controls": (), "arm": False, "max_new_tokens": 12}


def says(monkeypatch, model, text):
    """Make the model write this text in every generation, and then its stop token."""
    ids = [*model.tokenizer.encode(text, add_special_tokens=False), 2]
    scripts = {}

    def choose(logits, draws, **_):
        return torch.tensor([next(scripts.setdefault(row, iter(ids))) for row in draws])

    monkeypatch.setattr(behaviour, "choose_tokens", choose)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "n_samples": 2}])
def test_a_stop_string_cuts_the_text_and_ends_the_rows_steps(llama, monkeypatch, sampling):
    free = sl.measure_behaviour(llama.model, llama.pairs, **OPTIONS, **sampling)
    free_ids = [ids[ids >= 0].tolist() for ids in free["generated_ids"].values.reshape(-1, 12)]
    texts = [llama.model.tokenizer.decode(ids) for ids in free_ids]
    # Each lies across the joints of tokens, in one of the generations.
    stop = [texts[0][3:9], texts[-1][6:10]]
    n_rows, next_logits = [], generation._next_logits
    monkeypatch.setattr(
        generation,
        "_next_logits",
        lambda *arguments: n_rows.append(len(arguments[2])) or next_logits(*arguments),
    )
    result = sl.measure_behaviour(llama.model, llama.pairs, stop=stop, **OPTIONS, **sampling)
    for index, ids in enumerate(free_ids):
        expected = [
            free[name].values.flat[index] for name in ("generation", "n_tokens", "finished")
        ]
        for n_tokens in range(1, len(ids) + 1):
            text = llama.model.tokenizer.decode(ids[:n_tokens])
            if starts := [text.index(string) for string in stop if string in text]:
                expected = [text[: min(starts)].replace("\0", "␀"), n_tokens, 1]
                break
        found = [result[name].values.flat[index] for name in ("generation", "n_tokens", "finished")]
        assert found == expected
    assert result["n_tokens"].sum() < free["n_tokens"].sum()
    assert sum(n_rows) == (result["n_tokens"] - 1).sum()
    assert json.loads(result.stop_strings) == stop and "stop_strings" not in free.attrs


def test_a_pairs_stop_strings_are_added_to_the_users(llama, monkeypatch):
    says(monkeypatch, llama.model, "5\nQ: 9 END")
    pairs = [replace(llama.pairs[0], stop_strings=("\nQ:",)), llama.pairs[1]]
    result = sl.measure_behaviour(llama.model, pairs, stop=" END", **OPTIONS)
    assert result["generation"][:, 0, 0].values.tolist() == ["5", "5\nQ: 9"]
    assert result["accuracy"][0, 0] == 1 and json.loads(result.stop_strings) == [" END", "\nQ:"]


def test_a_sweep_stops_and_records_where(llama, monkeypatch):
    says(monkeypatch, llama.model, "5 END 9")
    graded = []
    monkeypatch.setattr(behaviour, "outcome", lambda text, *_, **__: graded.append(text))
    prompts = [llama.pairs[0].prompt]
    result = sl.measure_sweep(llama.model, prompts, lengths=[2], max_new_tokens=12, stop=" END")
    assert graded == ["5", "5"] and result.stop_strings == '[" END"]'


def test_thinking_that_the_prompt_opened_is_not_the_reply(llama, monkeypatch):
    says(monkeypatch, llama.model, "It is 5")
    pairs = [replace(llama.pairs[0], ends_in_thinking=True)]
    assert sl.measure_behaviour(llama.model, pairs, **OPTIONS)["unreadable"].all()


@pytest.mark.parametrize("stop", ["", ["a", ""], [3], None])
def test_what_is_no_stop_string_is_refused(llama, stop):
    with pytest.raises(sl.SinklensError, match="Give stop as a text or a list"):
        sl.measure_behaviour(llama.model, llama.pairs, stop=stop, **OPTIONS)


def test_under_sentencepiece_the_first_space_and_characters_in_bytes_are_kept():
    pieces = ["▁Sum:", "▁15", "<0x0A>", "<0xE9>", "<0x97>", "<0xAE>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert tokenizer.decode([1]) == "15"
    stopping, new_ids = Stopping(tokenizer, [0, 2], (), ["\n问"]), [1, 2, 3, 4, 5]
    assert [stopping.is_reached(new_ids[:n]) for n in range(1, 6)] == [False] * 4 + [True]
    assert stopping.read(new_ids) == (" 15", True) and stopping.read([1]) == (" 15", False)
    # The prompt's own line break is no part of a stop string.
    assert not stopping.is_reached([3, 4, 5])
    assert stopping.read([3]) == ("\N{REPLACEMENT CHARACTER}", False)


def test_a_server_is_sent_the_stop_strings_and_its_text_is_cut(llama, monkeypatch):
    sent = []

    def answer(server, path, reply_type, body):
        sent.append(body["stop"])
        return reply_type(choices=[{"text": "5\nQ: 9", "finish_reason": "length"}])

    monkeypatch.setattr(sl.Server, "check", lambda *_, **__: {"server_model": "tiny"})
    monkeypatch.setattr(sl.Server, "_ask", answer)
    pairs = [replace(llama.pairs[0], stop_strings=("\nQ:",))]
    result = sl.measure_behaviour(
        llama.model, pairs, stop="END", server=sl.Server("http://127.0.0.1:8000"), **OPTIONS
    )
    assert sent == [["END", "\nQ:"]] * 2
    assert (result["generation"] == "5").all() and result["finished"].all()


_HANGING = """
import os, signal, sys, threading, time
import sinklens as sl

def hang(*_, **__):
    # Python can miss a signal that comes just as its main thread begins to wait.
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
sl.Server.check = lambda *_, **__: {"server_model": "tiny"}
sl.Server.complete = hang
model = sl.load_model(sys.argv[1], device="cpu", on_demand=True)
server = sl.Server("http://127.0.0.1:8000", concurrency=1)
sl.measure_behaviour(model, sl.make_pairs(model, ["Why?"]), controls=(), arm=False, server=server)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot send itself Ctrl-C there")
@pytest.mark.slow
def test_ctrl_c_exits_while_a_reply_hangs(llama):
    words = [sys.executable, "-c", _HANGING, llama.folder]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGINT, done.stderr
