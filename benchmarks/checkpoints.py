"""Random bfloat16 checkpoints at the widths of the papers' models. Their results mean nothing."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

from benchmarks.measuring import PYTHIA, SMOLLM2


def llama_8b(folder: Path, n_layers: int) -> Path:
    config = hf.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=n_layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )
    return _save(folder, config, SMOLLM2)


def pythia_7b(folder: Path, n_layers: int) -> Path:
    config = hf.GPTNeoXConfig(
        vocab_size=50432,
        hidden_size=4096,
        intermediate_size=16384,
        num_hidden_layers=n_layers,
        num_attention_heads=32,
    )
    return _save(folder, config, PYTHIA)


def _save(folder: Path, config: Any, tokenizer: str) -> Path:
    config.save_pretrained(folder)
    _save_tokenizer(folder, tokenizer, config.vocab_size)
    with torch.device("meta"):
        shapes = hf.AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(0)
    # Drawing billions of numbers would take minutes, so every matrix is a window on one draw.
    pool = torch.randn(max(each.numel() for each in shapes.values()) + 10**4, dtype=torch.bfloat16)
    pool *= 0.02
    keys = list(shapes)
    files = {key: f"model-{n // 18:05d}.safetensors" for n, key in enumerate(keys)}

    def tensor(key: str) -> torch.Tensor:
        values = pool[keys.index(key) :][: shapes[key].numel()].view(shapes[key].shape)
        return values + 1 if key.endswith("norm.weight") else values.clone()

    for file in dict.fromkeys(files.values()):
        save_file({key: tensor(key) for key in keys if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def _save_tokenizer(folder: Path, name: str, size: int) -> None:
    """With made-up tokens added, because the census reads only the ids that a tokenizer has."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    written = json.loads((folder / "tokenizer.json").read_bytes())
    written["model"]["vocab"] = tokenizer.get_vocab() | {
        f"zq{n}": n for n in range(len(tokenizer), size)
    }
    (folder / "tokenizer.json").write_text(json.dumps(written))
