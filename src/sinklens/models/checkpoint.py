"""A checkpoint before its weights are read: config, tokenizer, and how to read each part."""

import json
import os
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import HookedTransformerConfig
from transformers import AutoConfig, AutoTokenizer

from sinklens.errors import SinklensError, check_choice
from sinklens.models.devices import choose_device, choose_dtype
from sinklens.models.families import FAMILIES, Family
from sinklens.models.source import Source
from sinklens.models.tensors import TensorReader, View
from sinklens.models.weights import State


class Checkpoint:
    """Has a model's `cfg` and `tokenizer`, so prompts can be checked before any weight loads."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        dtype: str | torch.dtype = "float32",
        device: str | torch.device | None = None,
        revision: str | None = None,
    ) -> None:
        dtype, device = choose_dtype(dtype), choose_device(device)
        self.source = Source.resolve(name, revision)
        self.revision = revision
        self.family, self.config = _read_config(self.source)
        self.tokenizer = _read_tokenizer(self.source)
        self.tensors = TensorReader(self.source, dtype, device)
        self.cfg = HookedTransformerConfig(
            **self.family.settings(self.config),
            model_name=self.source.name,
            dtype=dtype,
            device=str(device),
            init_weights=False,
        )
        if self.tokenizer is not None:
            self.cfg.default_prepend_bos = self.tokenizer.bos_token is not None
            self.cfg.tokenizer_prepends_bos = bool(self.tokenizer.encode(""))

    @property
    def version(self) -> str:
        """The hub commit, after the revision that led to it."""
        if self.source.commit is None:
            return "local"
        named = self.revision not in (None, self.source.commit)
        return f"{self.revision} ({self.source.commit})" if named else self.source.commit

    @property
    def unembedding(self) -> str:
        """The name of the tensor that gives the logits: the embedding's, where they are tied."""
        names = self.family.unembeddings
        fallback = self.family.embedding if self.config.tie_word_embeddings else names[0]
        return next((name for name in names if name in self.tensors), fallback)

    def read_part(self, part: str) -> State:
        """The state of one of the HookedTransformer's modules, such as "embed" or "blocks.3".

        "blocks.3.attn" reads that block's attention alone.
        """
        read, family = self.tensors.read, self.family
        if part == "embed":
            return {"W_E": self._scaled(read(family.embedding))}
        if part == "pos_embed":
            return {"W_pos": read("wpe.weight")}
        if part == "ln_final":
            gain = read(f"{family.final_norm}.weight") + int(family.gemma_scaling)
            if self.cfg.normalization_type == "RMS":
                return {"w": gain}
            return {"w": gain, "b": read(f"{family.final_norm}.bias")}
        if part == "unembed":
            weight = read(self.unembedding)
            return {"W_U": weight.T, "b_U": weight.new_zeros(len(weight))}
        prefix = part.removesuffix(".attn").replace("blocks", family.blocks)
        attention_only = part.endswith(".attn")

        def read_own(name: str, *view: View) -> Float[Tensor, "..."]:
            skipped = attention_only and name.startswith("mlp.")
            return torch.empty(0, 0) if skipped else read(f"{prefix}.{name}", *view)

        state = family.block(read_own, self.cfg, self.config)
        if not attention_only:
            return state
        return {name[5:]: each for name, each in state.items() if name.startswith("attn.")}

    def read_embedding(self, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d_model"]:
        return self._scaled(self.tensors.read_rows(self.family.embedding, tokens))

    def weight_files(self, n_blocks: int, unembeds: bool) -> list[str]:
        """The files that hold the embedding, the first blocks, and if asked the output."""
        family = self.family
        prefixes = [family.embedding, *(f"{family.blocks}.{n}." for n in range(n_blocks)), "wpe."]
        prefixes += [*family.unembeddings, f"{family.final_norm}."] * unembeds
        return self.tensors.files(lambda name: name.startswith(tuple(prefixes)))

    def _scaled(self, embedded: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return embedded.mul_(self.cfg.d_model**0.5) if self.family.gemma_scaling else embedded


def _read_config(source: Source) -> tuple[Family, Any]:
    try:
        written = json.loads((source.folder / "config.json").read_bytes())
        model_type = written["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SinklensError(
            f"{source.name} has no readable config.json with a model_type. Give a folder that "
            "transformers' save_pretrained wrote, or a hub id."
        ) from error
    check_choice("architecture", model_type, FAMILIES)
    if written.get("quantization_config"):
        raise SinklensError(f"{source.name} is quantised. Use the full-precision checkpoint.")
    try:
        config = AutoConfig.from_pretrained(source.folder)
    # transformers and the hub client each validate configs with error types of their own.
    except Exception as error:
        raise SinklensError(f"Mend the config.json of {source.name}: {error}") from error
    return FAMILIES[model_type], config.get_text_config()


def _read_tokenizer(source: Source) -> Any:
    """The checkpoint's own. TransformerLens's would add a BOS to a chat template's."""
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((source.folder / name).is_file() for name in files):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    # The tokenizers library raises a bare Exception.
    except Exception as error:
        raise SinklensError(
            f"The tokenizer of {source.name} does not load ({error}). Download or save it again."
        ) from error
    # What HookedTransformer's own methods expect of a tokenizer.
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
