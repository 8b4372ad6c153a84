import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import xarray as xr
from safetensors.torch import load_file, save_file

import sinklens as sl
from sinklens.limits import format_size
from sinklens.models.checkpoints.checkpoint import Checkpoint
from sinklens.models.hooked.reading import read_module
from sinklens.models.memory import Budget, Need
from tests.oracles import hooked_run
from tests.tiny import save_tiny

# Too little to hold the libraries as well, so nothing is kept.
TIGHT = "50MB"


@pytest.mark.parametrize(
    "analysis",
    [
        partial(sl.measure_attention, controls=sl.CONTROLS),
        sl.measure_displacement,
        sl.patch_heads,
        partial(sl.patch_filler, site=["resid", "kv"]),
        lambda model, pairs: sl.classify_heads(model),
    ],
)
def test_streaming_gives_the_numbers_of_a_resident_model(tiny, analysis):
    streamed = sl.load_model(tiny.folder, device="cpu", max_memory=TIGHT)
    xr.testing.assert_identical(analysis(streamed, tiny.pairs), analysis(tiny.model, tiny.pairs))
    assert sum(not block.attn.W_O.is_meta for block in streamed.blocks) <= 1


def test_a_streamed_model_can_be_called(tiny):
    streamed, ids = sl.load_model(tiny.folder, max_memory=TIGHT), tiny.pairs[0].filled_ids
    assert hooked_run(streamed, ids).logits.equal(hooked_run(tiny.model, ids).logits)


def test_an_edit_that_streaming_would_lose_is_refused(llama):
    model = sl.load_model(llama.folder, on_demand=True)
    with torch.no_grad():
        model.blocks[1].attn.W_O.zero_()
    with pytest.raises(sl.SinklensError, match="would be lost"):
        sl.measure_attention(model, llama.pairs)


@pytest.fixture
def reads(monkeypatch):
    names = []

    def read_and_note(checkpoint, module_name):
        names.append(module_name)
        return read_module(checkpoint, module_name)

    monkeypatch.setattr("sinklens.models.hooked.streaming.read_module", read_and_note)
    return names


def test_a_block_is_read_once_for_as_many_prompts_as_fit(llama, reads, monkeypatch):
    model = sl.load_model(llama.folder, max_memory=TIGHT)
    pairs = sl.make_pairs(model)
    # As if the model were too large to keep, with room for activations all the same.
    monkeypatch.setattr(Need, "resident", 10**12)
    model.weight_store.budget = Budget(limit=10**9, overhead=0)
    result = sl.measure_attention(model, pairs)
    assert reads == ["blocks.0", "blocks.1", "blocks.2"]
    xr.testing.assert_identical(result, sl.measure_attention(llama.model, pairs))


def test_what_cannot_fit_is_refused_before_a_weight_is_read(llama, reads):
    model = sl.load_model(llama.folder, max_memory="20KB")
    with pytest.raises(sl.SinklensError, match=r"needs about .* MB of memory, as it needs every"):
        sl.patch_heads(model, llama.pairs, method="attribution")
    assert reads == []


def test_the_first_layers_need_only_their_shards(cli, tmp_path):
    folder = tmp_path / "model"
    save_tiny("llama", folder, shard_size="30KB")
    needed = Checkpoint(folder).weight_files(n_blocks=1, unembeds=False)
    unneeded = [path for path in folder.glob("*.safetensors") if path.name not in needed]
    assert len(unneeded) >= 2
    for path in unneeded:
        path.unlink()
    command = ["run", "--model", folder, "--analyses", "attention", "--limit", 2]
    assert cli(*command, "--layers", 0, "--out", tmp_path / "first").exit_code == 0
    assert "Restore that file" in cli(*command, "--out", tmp_path / "all").output


def test_only_those_shards_are_downloaded_and_their_size_is_said(cli, tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "0123abc"
    save_tiny("qwen2", remote, shard_size="30KB")
    shutil.copytree(remote, cache, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(cache))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file, **__: shutil.copy(remote / file, cache)
    )
    monkeypatch.setattr(
        "huggingface_hub.get_hf_file_metadata",
        lambda url: type("", (), {"size": (remote / Path(url).name).stat().st_size}),
    )
    flags = ["--analyses", "attention", "--layers", 0, "--limit", 2, "--out", tmp_path / "out"]
    result = cli("run", "--model", "owner/model", *flags)
    fetched = list(cache.glob("*.safetensors"))
    assert 0 < len(fetched) < len(list(remote.glob("*.safetensors")))
    assert f"To download: {format_size(sum(f.stat().st_size for f in fetched))}" in result.output


def as_bin_shards(source, folder, extra):
    """The layout of Pythia 6.9B: two .bin shards, with buffers among the weights."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors") | extra
    files = {key: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, key in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({key: tensors[key] for key in files if files[key] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_bin_shards_are_read(tiny_of, tmp_path):
    tiny = tiny_of("pythia")
    extra = {"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-1e9)}
    model = sl.load_model(as_bin_shards(tiny.folder, tmp_path / "bin", extra), on_demand=True)
    assert hooked_run(model, [5, 6, 7]).logits.equal(hooked_run(tiny.model, [5, 6, 7]).logits)


def test_pickled_code_is_not_run(tiny_of, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = as_bin_shards(tiny_of("pythia").folder, tmp_path / "bin", {"code": Marker()})
    with pytest.raises(sl.SinklensError, match="never runs pickled code"):
        sl.load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_names_of_gemmas_text_tower(tiny_of, tmp_path, prefix):
    tiny = tiny_of("gemma3-multimodal")
    weights = shutil.copytree(tiny.folder, tmp_path / "copy") / "model.safetensors"
    tensors = {
        key.replace("language_model.model.", prefix).replace("model.language_model.", prefix): value
        for key, value in load_file(weights).items()
    }
    assert f"{prefix}layers.0.self_attn.q_norm.weight" in tensors
    save_file(tensors, weights)
    model = sl.load_model(weights.parent)
    assert hooked_run(model, [5, 6, 7]).logits.equal(hooked_run(tiny.model, [5, 6, 7]).logits)


def test_amounts_of_memory_are_read_and_written():
    limits = [Budget.of(size, "cpu").limit for size in ("6GB", "1.5 gb", "2MiB", 123)]
    assert limits == [6e9, 1.5e9, 2**21, 123]
    assert [format_size(n) for n in (6 * 10**9, 1_500_000, 123)] == ["6.0 GB", "1.5 MB", "123 B"]
    for size in ("lots", "0GB", -1):
        with pytest.raises(sl.SinklensError, match="not an amount of memory"):
            Budget.of(size, "cpu")
