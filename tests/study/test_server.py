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
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_another_model_or_tokenizer_is_refused(served, real, monkeypatch):
    monkeypatch.setenv("SINKLENS_API_KEY", KEY)
    with pytest.raises(sl.SinklensError, match="not tiny-Instruct"):
        sl.Server(served.url).check("tiny-Instruct", served.model.tokenizer)
    with pytest.raises(sl.SinklensError, match="is not this model's"):
        sl.Server(served.url).check("tiny", real("gpt2").tokenizer)


@pytest.fixture
def faulty(llama, monkeypatch):
    """Answers completions from a list of statuses, and then with `reply`."""
    state = SimpleNamespace(statuses=[], reply={}, bodies=[], open=0, most=0)

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            self.send(200, {"data": [{"id": "alias", "root": str(llama.folder)}]})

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
            choice = {"text": "\\boxed{5}", "finish_reason": "stop"}
            return self.send(200, {"choices": [choice]} | state.reply)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("SINKLENS_API_KEY", KEY)
    monkeypatch.setattr(server, "_RETRY", server._RETRY.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()

        def ask(concurrency=1, controls=()):
            own = sl.Server(f"http://127.0.0.1:{running.server_port}", concurrency=concurrency)
            return sl.measure_behaviour(
                llama.model, llama.pairs, controls=controls, arm=False, server=own
            )

        state.ask = ask
        yield state
        running.shutdown()


def test_requests_overlap_and_are_retried(faulty, llama):
    faulty.statuses = [503, 429]
    result = faulty.ask(concurrency=3)
    assert result["accuracy"][:, 0].values.tolist() == [each.answer == "5" for each in QUESTIONS]
    assert len(faulty.bodies) == 8 and 1 < faulty.most <= 3
    assert llama.pairs[2].filled_ids in [body["prompt"] for body in faulty.bodies]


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
