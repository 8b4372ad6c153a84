"""A checkpoint before its weights are read: its config, its tokenizer and where its tensors are.

A checkpoint also decides the back end. If its architecture is one of `hooked/families`, and the
installed TransformerLens has HookedTransformer, it loads as that. Any other runs on transformers'
own layers. A *skeleton* here is a transformers model on the meta device, which holds no weights.
"""

import hashlib
import json
import os
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sinklens.errors import SinklensError, check_choice
from sinklens.models.checkpoints.adapters import CONFIG as ADAPTER_CONFIG
from sinklens.models.checkpoints.adapters import Adapter
from sinklens.models.checkpoints.names import misshapen, missing, refuse_extra, short_name
from sinklens.models.checkpoints.source import Source
from sinklens.models.checkpoints.tensors import WEIGHT_FILES, TensorReader
from sinklens.models.devices import choose_device, choose_dtype
from sinklens.models.hooked.families import family_of
from sinklens.models.hooked.families.base.weights import StateDict
from sinklens.models.hooked.library import HAS_HOOKED_TRANSFORMER, hooked_config
from sinklens.models.library_bars import without_progress_bars
from sinklens.models.wrapped.model import WrappedConfig, embedding_and_head_names
from sinklens.results.steps import is_checkpoint

BACKENDS = ("auto", "transformers")


class Checkpoint:
    """A model's `cfg` and `tokenizer`, with which prompts can be checked before any weight loads.

    The arguments are those of `load_model`.

    Attributes:
        given: What the user named.
        source: Where the weights are. It differs from `given` for an adapter that names its base.
        adapter: The LoRA adapter in `given`, if there is one.
        whole_config: transformers' config, of all towers if the model is multimodal.
        config: transformers' config of the text model.
        cfg: The config under TransformerLens's names. The loaded model shares it.
        family: How it loads as a HookedTransformer, or None if it runs on transformers' layers.
        skeleton: The transformers model without its weights, if `family` is None.
        tensors: The reader of its weights, with the adapter merged in.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        dtype: str | torch.dtype = "float32",
        device: str | torch.device | None = None,
        revision: str | None = None,
        backend: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        check_choice("backend", backend, BACKENDS)
        dtype, device = choose_dtype(dtype), choose_device(device)
        self.trust_remote_code = trust_remote_code
        self.given = Source.resolve(name, revision, trust_remote_code)
        has_adapter = (self.given.folder / ADAPTER_CONFIG).is_file()
        self.adapter = Adapter(self.given) if has_adapter else None
        self.source = _source_of_weights(self.given, self.adapter, trust_remote_code)
        self.whole_config = _read_config(self.source, trust_remote_code)
        self.config = self.whole_config.get_text_config()
        self.tokenizer = _read_tokenizer(self.given, trust_remote_code)
        if self.tokenizer is None:
            self.tokenizer = _read_tokenizer(self.source, trust_remote_code)
        if self.tokenizer is None and is_checkpoint(self.given.folder.name):
            # A Trainer that was not given the tokenizer saves none with its checkpoints.
            above = replace(self.given, folder=self.given.folder.resolve().parent)
            self.tokenizer = _read_tokenizer(above, trust_remote_code)
        if self.adapter:
            self._fit(self.adapter)

        self.family: Any = None
        self.skeleton: Any = None
        if backend == "auto" and HAS_HOOKED_TRANSFORMER:
            self.family = family_of(self.whole_config.model_type)
        if self.family:
            self.cfg = self._hooked_config(dtype, device)
            self._embedding, self._heads = self.family.embedding, self.family.unembeddings
            self.tensors = TensorReader(self.source, dtype, device, self.adapter)
        else:
            self.skeleton = self._build_skeleton()
            self.cfg = WrappedConfig.of(self.skeleton, self.given.name, dtype, device)
            self._embedding, self._heads = _stored_names(self.skeleton)
            # transformers builds its model on the CPU, so a GPU would hold each weight twice.
            self.tensors = TensorReader(self.source, dtype, torch.device("cpu"), self.adapter)
        # Other architectures' tensors are renamed by transformers, which then says what is amiss.
        if family_of(self.whole_config.model_type):
            self.tensors.shapes = _stored_shapes(self.skeleton or self._build_skeleton())
        # A multimodal config may say this of the whole model, or of its text model.
        configs = (self.whole_config, self.config)
        if any(getattr(config, "tie_word_embeddings", False) for config in configs):
            self.tensors.tied = (self._embedding, *self._heads)

    def _hooked_config(self, dtype: torch.dtype, device: torch.device) -> Any:
        cfg = hooked_config(
            **self.family.settings(self.config),
            model_name=self.given.name,
            dtype=dtype,
            device=str(device),
            init_weights=False,
        )
        if self.tokenizer is not None:
            cfg.default_prepend_bos = self.tokenizer.bos_token is not None
            cfg.tokenizer_prepends_bos = bool(self.tokenizer.encode(""))
        return cfg

    def _build_skeleton(self) -> Any:
        try:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(
                    deepcopy(self.whole_config),
                    trust_remote_code=self.trust_remote_code,
                    attn_implementation="eager",
                )
        # A model's own code can fail in any way.
        except Exception as error:
            raise SinklensError(
                f"transformers builds no causal language model from {self.source.name}, whose "
                f"architecture is {self.whole_config.model_type!r}: "
                f"{str(error).splitlines()[0][:200]}"
            ) from error

    def _fit(self, adapter: Adapter) -> None:
        """Take on the adapter's vocabulary, and match its tensors with the model's modules."""
        skeleton = self._build_skeleton()
        embedding, heads = _stored_names(skeleton)
        n_tokens = adapter.vocabulary_size((embedding, *heads))
        if n_tokens and n_tokens != self.config.vocab_size:
            self.config.vocab_size = n_tokens
            skeleton = self._build_skeleton()
        adapter.fit(skeleton, embedding, heads)

    @property
    def version(self) -> str:
        """The version of what was named and, for an adapter, of a base model from the hub."""
        if self.source is self.given or self.source.commit is None:
            return self.given.version
        return f"{self.given.version}, on {self.source.name} at {self.source.version}"

    @property
    def unembedding(self) -> str:
        """The name of the stored tensor that gives the logits."""
        for name in self._heads:
            if name in self.tensors:
                return name
        raise self._no_head_error()

    def _no_head_error(self) -> SinklensError:
        return SinklensError(
            f"{self.source.name} was saved without its language-model head ({self._heads[0]}), so "
            "it has no logits. Save the whole model, as AutoModelForCausalLM loads it."
        )

    @property
    def is_tied(self) -> bool:
        """Whether one tensor is both the embedding and the unembedding, with the adapter merged."""
        return bool(self.tensors.tied) and self.tensors.are_same(self._embedding, self.unembedding)

    def load_with_transformers(self) -> Any:
        """Read all the weights into the model that transformers builds, with any adapter merged."""
        weights = self.tensors.state_dict()
        config = deepcopy(self.skeleton.config)
        if vars(config).pop("quantization_config", None):
            _unpack_mxfp4(weights, self.cfg.dtype)
        embedding, head = embedding_and_head_names(self.skeleton)
        # A module that holds the model as its `model` puts that before every name.
        if f"model.{embedding}" in weights or f"model.{head}" in weights:
            weights = {key.removeprefix("model."): weight for key, weight in weights.items()}
        needed = [embedding]
        if not self.is_tied:
            needed.append(head)
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        # A tied checkpoint stores only one of the two, under either name.
        stored = set(map(short_name, weights))
        for name in needed:
            if short_name(name) not in stored and short_name(name) in self.tensors:
                weights[name] = self.tensors.read(short_name(name))
        with without_progress_bars():
            model, report = type(self.skeleton).from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=self.cfg.dtype,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        refuse_extra(self.source.name, report["unexpected_keys"])
        if report["mismatched_keys"]:
            name, stored_shape, shape = min(report["mismatched_keys"])
            raise misshapen(self.source.name, name, tuple(stored_shape), tuple(shape))
        if head in report["missing_keys"]:
            raise self._no_head_error()
        if report["missing_keys"]:
            raise missing(self.source.name, min(report["missing_keys"]))
        return model.to(self.cfg.device).eval()

    def weight_files(self, n_blocks: int, unembeds: bool) -> list[str]:
        """List the files that hold the embedding, the first blocks and, if asked, the unembedding.

        A model on transformers' layers is loaded whole, so it needs every file.
        """
        family = self.family
        if not family:
            return self.tensors.files()
        prefixes = [family.embedding, "wpe."]
        prefixes += [f"{family.blocks}.{layer}." for layer in range(n_blocks)]
        if unembeds:
            prefixes += [*family.unembeddings, f"{family.final_norm}."]
        return self.tensors.files(tuple(prefixes))

    def weights_digest(self) -> str:
        """Hash the content of the weight files and of any adapter, without downloading them."""
        hashes = sorted(map(self.source.sha256, self.tensors.files()))
        if self.adapter:
            hashes.append(self.adapter.digest)
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def _unpack_mxfp4(weights: StateDict, dtype: torch.dtype) -> None:
    """Unpack gpt-oss's experts, which are stored as blocks of 4-bit numbers with their scales."""
    for name in [key.removesuffix("_blocks") for key in weights if key.endswith("_blocks")]:
        if f"{name}_scales" in weights:
            packed = weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales")
            weights[name] = convert_moe_packed_tensors(*packed, dtype=dtype)


def _stored_names(skeleton: Any) -> tuple[str, tuple[str, ...]]:
    """Give the embedding's short name, and every one that files may store the head under.

    The first of those is the name that transformers has for it.
    """
    embedding, head = map(short_name, embedding_and_head_names(skeleton))
    family = family_of(skeleton.config.model_type)
    other_names = family.unembeddings if family else ()
    return embedding, tuple(dict.fromkeys((head, *other_names)))


def _stored_shapes(skeleton: Any) -> dict[str, tuple[int, ...]]:
    """Give the shape of each of a skeleton's tensors, by every short name that it may have."""
    shapes = {short_name(key): tuple(empty.shape) for key, empty in skeleton.state_dict().items()}
    _, heads = _stored_names(skeleton)
    return shapes | dict.fromkeys(heads, shapes[heads[0]])


def _holds_a_model(source: Source) -> bool:
    """Whether it has a config and weights of its own, and not an adapter alone."""
    if not (source.folder / "config.json").is_file():
        return False
    patterns = ("model*.safetensors*", "pytorch_model*.bin*")
    is_at_hand = any(any(source.folder.glob(pattern)) for pattern in patterns)
    return is_at_hand or any(map(source.is_known_to_have, WEIGHT_FILES))


def _source_of_weights(given: Source, adapter: Adapter | None, with_code: bool) -> Source:
    """Find the weights: beside any adapter, or else in the base model that it names."""
    if adapter is None or _holds_a_model(given):
        return given
    if not (base := adapter.config.get("base_model_name_or_path")):
        raise SinklensError(
            f"{given.name} holds an adapter but no model. Name its base as "
            f"base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    try:
        source = Source.resolve(base, adapter.config.get("revision"), with_code)
    except SinklensError as error:
        raise SinklensError(
            f"{given.name} is an adapter, and the base model that its {ADAPTER_CONFIG} names does "
            f"not load. {error}"
        ) from error
    if (source.folder / ADAPTER_CONFIG).is_file() and source.folder != given.folder:
        raise SinklensError(f"The base model {base} has an adapter of its own. Merge that first.")
    return source


def _read_config(source: Source, trust_remote_code: bool) -> Any:
    """Load transformers' config, and refuse an unknown architecture or quantised weights."""
    try:
        config_json = json.loads((source.folder / "config.json").read_bytes())
        model_type = config_json["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        fix = "Give a folder that transformers' save_pretrained wrote, or a hub id."
        if any(source.folder.glob("checkpoint-*/")):
            fix = "Name one of its checkpoints, or run them all by step with --checkpoints."
        raise SinklensError(
            f"{source.name} has no readable config.json with a model_type. {fix}"
        ) from error
    if model_type not in CONFIG_MAPPING and not (config_json.get("auto_map") and trust_remote_code):
        fix = "Check its config.json, and whether this version of transformers knows it."
        if config_json.get("auto_map"):
            fix = (
                "It comes with code of its own. If you trust that, pass --trust-remote-code "
                "(trust_remote_code=True in Python)."
            )
        raise SinklensError(f"Unknown architecture {model_type!r} in {source.name}. {fix}")
    quantised = config_json.get("quantization_config")
    method = quantised.get("quant_method") if isinstance(quantised, dict) else None
    if quantised and (model_type, method) != ("gpt_oss", "mxfp4"):
        raise SinklensError(
            f"{source.name} is quantised. Use a checkpoint in full precision, or load it "
            "dequantised with transformers and call sinklens.wrap_model."
        )
    try:
        return AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    # transformers and the hub client each validate configs with error types of their own.
    except Exception as error:
        raise SinklensError(f"Mend the config.json of {source.name}: {error}") from error


def _read_tokenizer(source: Source, trust_remote_code: bool) -> Any:
    """Load the tokenizer as it was saved. TransformerLens's would double a chat template's BOS."""
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((source.folder / name).is_file() for name in files):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=trust_remote_code
        )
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
