"""Generation on a server: a real llama-server on the loopback address, and a faulty stand-in."""

import json
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import gguf
import pytest
import urllib3

import sinklens as sl
from sinklens.engine import server
from tests.conftest import QUESTIONS
from tests.tiny import VOCABULARY, save_tiny

KEY = "a-key-for-this-test"


def write_gguf(path, model, tokenizer):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = [tokenizer.convert_ids_to_tokens(n) or f"[{n}]" for n in range(VOCABULARY)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3] * 3 + [1] * (VOCABULARY - 3))
    writer.add_token_merges([" ".join(each) for each in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring entries, where transformers rotates halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, (".weight",)), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the path")
    folder = tmp_path_factory.mktemp("served") / "tiny"
    rope = {"rope_type": "default", "rope_theta": 1e4}
    reference = save_tiny("llama", folder, rope_parameters=rope)
    model = sl.load_model(folder, device="cpu")
    # Random weights would write pieces of characters, which a server holds back.
    broken = [n for n in range(VOCABULARY) if not model.tokenizer.decode([n]).isascii() or n >= 512]
    reference.lm_head.weight.data[broken] = 0
    reference.save_pretrained(folder)
    write_gguf(file := folder.with_name("tiny-f32.gguf"), reference, model.tokenizer)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c 1024 -np 2 -t 1 -ctk f32 -ctv f32 -fa off"
    words = ["llama-server", "-m", file, "--api-key", KEY, *flags.split()]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            retries = urllib3.Retry(
                100, backoff_factor=0.1, backoff_max=0.5, status_forcelist=[503]
            )
            urllib3.request("GET", f"{url}/health", retries=retries)
            yield SimpleNamespace(url=url, folder=folder, model=sl.load_model(folder, device="cpu"))
        finally:
            process.kill()


def test_llama_server_generates_what_the_engine_does(served, cli, tmp_path, monkeypatch):
    weightless = shutil.copytree(served.folder, tmp_path / "tiny")
    (weightless / "model.safetensors").unlink()
    command = ["run", "--model", weightless, "--analyses", "behaviour", "--filler-tokens", 4]
    command += ["--set", f"behaviour.server={served.url}/v1", "--out", tmp_path / "run"]
    command += ["--set", "behaviour.max_new_tokens=5"]
    assert "SINKLENS_API_KEY" in cli(*command, "--limit", 2).output
    monkeypatch.setenv("SINKLENS_API_KEY", KEY)
    assert "cannot run position" in cli(*command, "--controls", "position").output
    for limit in (2, 3):
        result = cli(*command, "--limit", limit)
        assert result.exit_code == 0 and "skips the position control and ARM" in result.output
    remote = sl.load_run(tmp_path / "run")["behaviour"]
    pairs = sl.make_pairs(served.model, sl.read_prompts()[:3], sl.Filler(n_tokens=4))
    local = sl.measure_behaviour(
        served.model, pairs, controls=sl.CONTROLS[1:], arm=False, max_new_tokens=5
    )
    for name in ("generation", "finished", "n_tokens"):
        assert remote[name].equals(local[name])
    assert remote.server_model.endswith("tiny-f32.gguf") and "same ids" in remote.server_tokenizer
    manifest = json.loads((tmp_path / "run" / "manifest.json").read_text())
    assert manifest["dtype"] == remote.attrs["dtype"] and manifest["dtype"] in (
        "float32",
        "unknown",
    )
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_another_model_or_tokenizer_is_refused(served, real, monkeypatch):
    monkeypatch.setenv("SINKLENS_API_KEY", KEY)
    with pytest.raises(sl.SinklensError, match="not tiny-Instruct"):
        sl.Server(served.url).check("tiny-Instruct", served.model.tokenizer)
    with pytest.raises(sl.SinklensError, match="is not this model's"):
        sl.Server(served.url).check("tiny", real("gpt2").tokenizer)


def test_llama_server_keeps_special_tokens_and_stops_where_it_is_told(served, monkeypatch):
    monkeypatch.setenv("SINKLENS_API_KEY", KEY)
    tokenizer, remote = served.model.tokenizer, sl.Server(served.url)
    name = remote.check("tiny", tokenizer)["server_model"]

    def complete(stop=(), stop_strings=(), **more):
        ids = tokenizer.encode("What is 2 + 3?")
        return remote.complete(name, ids, stop, stop_strings, max_tokens=6, temperature=0, **more)

    whole = complete()
    ending = whole["generation"][3:6]
    stopped = complete(stop_strings=[ending])
    assert stopped["generation"] == whole["generation"].partition(ending)[0]
    assert stopped["finished"] and stopped["n_tokens"] < 6 and not whole["finished"]
    only_special = {"logit_bias": [[1, 100]]}
    assert complete(**only_special)["generation"] == tokenizer.decode([1] * 6)
    stopped = complete(stop=[1], **only_special)
    assert (stopped["generation"], stopped["finished"], stopped["n_tokens"]) == ("", True, 1)


@pytest.fixture
def faulty(llama, monkeypatch):
    """Answers completions from lists of statuses and of raw contents, and then with `reply`."""
    state = SimpleNamespace(statuses=[], contents=[], reply={}, bodies=[], open=0, most=0)
    state.cards, state.settings = [{"id": "alias", "root": str(llama.folder)}], {}
    state.pages = {}

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content if type(content) is bytes else json.dumps(content).encode())

        def do_GET(self):
            pages = {"/v1/models": {"data": state.cards}, "/get_server_info": state.settings}
            pages |= state.pages
            self.send(200 if self.path in pages else 404, pages.get(self.path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":
                return self.send(200, {"tokens": llama.model.tokenizer.encode(body["prompt"])})
            state.bodies.append(body)
            state.open += 1
            time.sleep(0.05)
            state.most, state.open = max(state.most, state.open), state.open - 1
            if state.statuses:
                return self.send(state.statuses.pop(0), self.headers["Authorization"])
            if state.contents:
                return self.send(200, state.contents.pop(0))
            choice = {"text": "\\boxed{5}", "finish_reason": "stop"}
            return self.send(200, {"choices": [choice]} | state.reply)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("SINKLENS_API_KEY", KEY)
    monkeypatch.setattr(server, "_RETRY", server._RETRY.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()

        def ask(concurrency=1, controls=()):
            own = sl.Server(f"http://127.0.0.1:{running.server_port}", concurrency=concurrency)
            return sl.measure_behaviour(
                llama.model, llama.pairs, controls=controls, arm=False, server=own
            )

        def check(name, model=None):
            state.server = sl.Server(f"http://127.0.0.1:{running.server_port}", model)
            return state.server.check(name, llama.model.tokenizer)["server_model"]

        def complete(*stop_strings, temperature=0):
            name = check("any", state.cards[0]["id"])
            sampling = {"max_tokens": 50, "temperature": temperature, "seed": 7}
            return state.server.complete(name, [5, 6, 7], [2], stop_strings, **sampling)

        state.ask, state.check, state.complete = ask, check, complete
        yield state
        running.shutdown()


def test_requests_overlap_and_are_retried(faulty, llama):
    faulty.statuses = [503, 429]
    result = faulty.ask(concurrency=3)
    assert result["accuracy"][:, 0].values.tolist() == [each.answer == "5" for each in QUESTIONS]
    assert len(faulty.bodies) == 8 and 1 < faulty.most <= 3
    assert llama.pairs[2].filled_ids in [body["prompt"] for body in faulty.bodies]


VLLM_CONFIG = "model='m', dtype=torch.bfloat16, quantization={}, kv_cache_dtype=auto"


@pytest.mark.parametrize(
    ("owner", "pages", "expected"),
    [
        ("vllm", {}, "unknown"),
        ("vllm", {"/server_info": {"vllm_config": VLLM_CONFIG.format(None)}}, "bfloat16"),
        (
            "vllm",
            {"/server_info": {"vllm_config": VLLM_CONFIG.format("fp8")}},
            "bfloat16, quantised by fp8",
        ),
        ("sglang", {"/server_info": {"dtype": "auto"}}, "unknown"),
        ("sglang", {"/get_server_info": {"dtype": "half"}}, "float16"),
        ("llamacpp", {"/props": {"model_ftype": "Q8_0"}}, "Q8_0"),
        ("llamacpp", {"/props": b"<html>Sign in</html>"}, "unknown"),
    ],
)
def test_the_dtype_is_the_servers_or_unknown(faulty, owner, pages, expected):
    faulty.cards[0]["owned_by"], faulty.pages = owner, pages
    assert faulty.ask(concurrency=6).attrs["dtype"] == expected


def test_retries_end_and_no_message_shows_the_key(faulty):
    faulty.statuses = [500] * 50
    with pytest.raises(sl.SinklensError, match=r"status 500: .Bearer \[key\]"):
        faulty.ask()
    assert 5 <= len(faulty.bodies) <= 10
    with pytest.raises(sl.SinklensError, match="no user, password or query"):
        sl.Server(f"http://me:{KEY}@127.0.0.1:1")


def test_a_cut_prompt_and_a_hook_are_refused(faulty):
    faulty.reply = {"usage": {"prompt_tokens": 3}}
    with pytest.raises(sl.SinklensError, match="read 3 tokens"):
        faulty.ask()
    with pytest.raises(sl.SinklensError, match="cannot run mine"):
        faulty.ask(controls=[sl.Condition("mine", hooks=[("hook_embed", print)])])


def completion(text, reason="stop", **usage):
    return {"choices": [{"text": text, "finish_reason": reason}], "usage": usage or None}


@pytest.mark.parametrize(
    ("name", "listed", "expected"),
    [
        ("run2/checkpoint-500", ["run1/checkpoint-500", "run2/checkpoint-500"], 1),
        ("run2/checkpoint-500", ["run1/checkpoint-500"], None),
        ("run2/checkpoint-500", ["checkpoint-500", "run1/checkpoint-500-f16.gguf"], None),
        ("Qwen/Qwen3-8B", ["someone/Qwen3-8B", "Qwen/Qwen3-8B-AWQ", "qwen3-8b"], None),
        ("Qwen/Qwen3-8B", ["Qwen3-8B-Q4_K_M.gguf"], None),
        ("Qwen/Qwen3-8B", ["a/Qwen3-8B.gguf", "b/Qwen3-8B.gguf"], None),
        ("Qwen/Qwen3-8B", ["Qwen3-8B-Base-BF16.gguf", "models/Qwen3-8B-BF16.gguf"], 1),
        ("Qwen/Qwen3-8B", ["Qwen3-8B.gguf", "Qwen/Qwen3-8B"], 1),
        ("gpt2", ["someone/gpt2", "openai-community/gpt2"], 1),
    ],
)
def test_a_model_is_matched_by_its_whole_name(faulty, name, listed, expected):
    faulty.cards = [{"id": listed_name} for listed_name in listed]
    if expected is None:
        with pytest.raises(sl.SinklensError, match=f"serves {', '.join(listed)}, .*server_model"):
            faulty.check(name)
    else:
        assert faulty.check(name) == listed[expected]
    assert faulty.check(name, model=listed[0]) == listed[0]


def test_a_folder_and_an_adapter_are_asked_for_as_the_server_knows_them(faulty, llama, monkeypatch):
    monkeypatch.chdir(llama.folder.parent)
    assert faulty.check(f"./{llama.folder.name}/") == "alias"
    adapter = {"id": "tuned", "root": "me/adapter", "parent": "me/base"}
    faulty.cards = [adapter | {"root": "me/base"}, {"id": "me/base"}]
    assert faulty.check("me/base") == "me/base"
    for owner, served_name in [("vllm", "tuned"), ("sglang", "me/base:tuned")]:
        faulty.cards = [{"id": "me/base"}, adapter | {"owned_by": owner}]
        assert faulty.check("me/adapter") == served_name


@pytest.mark.parametrize("reply", [completion(" 15"), completion(" 15\nQ: What\n\n", "length")])
def test_a_reply_that_reaches_a_stop_string_is_finished(faulty, reply):
    faulty.reply = reply
    generated = faulty.complete("\n\n", "\nQ:")
    assert (generated["generation"], generated["finished"]) == (" 15", True)
    assert faulty.bodies[0]["stop"] == ["\n\n", "\nQ:"]


def test_sglang_samples_only_if_it_uses_the_seed(faulty):
    faulty.cards[0]["owned_by"] = "sglang"
    assert faulty.complete()["finished"]
    with pytest.raises(sl.SinklensError, match="--enable-deterministic-inference"):
        faulty.complete(temperature=0.7)
    faulty.settings = {"enable_deterministic_inference": True}
    with pytest.raises(sl.SinklensError, match="same text whatever the seed"):
        faulty.complete(temperature=0.7)
    faulty.contents = [completion("one"), completion("another")]
    assert faulty.complete(temperature=0.7)["finished"] and faulty.bodies[-1]["seed"] == 7


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        (4096, "--generation-config vllm"),
        (None, "--generation-config vllm"),
        (43, "out of context"),
    ],
)
def test_a_generation_that_stops_early_is_refused_with_its_cause(faulty, context, cause):
    faulty.cards[0] |= {"owned_by": "vllm", "max_model_len": context}
    faulty.reply = completion("So", "length", prompt_tokens=3, completion_tokens=40)
    with pytest.raises(sl.SinklensError, match=f"40 of 50 new tokens.*{cause}"):
        faulty.complete()


def test_a_cut_off_reply_is_asked_for_again(faulty):
    faulty.contents = [b'{"choices": [{"te', b"", completion("So", "abort"), completion("S", None)]
    assert faulty.complete()["generation"] == "\\boxed{5}"
    faulty.contents, faulty.bodies = [b'{"choices": "caf\xc3'] * 9, []
    with pytest.raises(sl.SinklensError, match="cut off after 17 bytes"):
        faulty.complete()
    assert len(faulty.bodies) == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "shape, as a whole"),
        ({"error": "overloaded"}, "shape, choices.*overloaded"),
        ({"choices": []}, "shape, choices"),
        ({"choices": ["15"]}, "shape, choices.0"),
        (completion(None), "shape, choices.0.text"),
        (completion("15", completion_tokens="many"), "shape, usage.completion_tokens"),
        (b"<html>Sign in</html>", "not JSON: <html>Sign in"),
    ],
)
def test_a_reply_of_an_odd_shape_is_described(faulty, content, message):
    faulty.contents = [content]
    with pytest.raises(sl.SinklensError, match=message):
        faulty.complete()


def test_a_list_of_models_of_an_odd_shape_is_described(faulty):
    faulty.cards = [{"name": "alias"}]
    with pytest.raises(sl.SinklensError, match=r"v1/models failed .*shape, data\.0\.id"):
        faulty.check("alias")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "analyses = ['behaviour', 'sweep']\nlimit = 1\nsweep.revisions = ['a', 'b']",
            "holds one model",
        ),
        ("[[compare]]\nrevision = 'a'\n[[compare]]\nrevision = 'b'", "both ask the server"),
    ],
)
def test_one_server_does_not_answer_for_several_revisions(cli, llama, tmp_path, keys, message):
    study = tmp_path / "study.toml"
    study.write_text(f"model = '{llama.folder}'\nbehaviour.server = 'http://127.0.0.1:1'\n{keys}")
    result = cli("run", study, "--out", tmp_path / "out")
    assert result.exit_code == 1 and message in result.output


def test_a_revision_needs_a_served_name_of_its_own():
    with pytest.raises(sl.SinklensError, match="does not say which revision"):
        sl.Server("http://127.0.0.1:1").check_revision("step1000")
    sl.Server("http://127.0.0.1:1", model="early").check_revision("step1000")
