"""Reading a LoRA adapter as peft saves one, and merging it into each weight as that is read.

The result equals peft's own. An adapter for which that cannot be promised is refused.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float, Shaped
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sinklens.errors import SinklensError
from sinklens.models.checkpoints.names import OTHER_TOWERS, as_saved, short_name
from sinklens.models.checkpoints.source import Source
from sinklens.models.checkpoints.tensors import opened
from sinklens.models.devices import full_precision

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE_IT = (
    "Merge it with peft's merge_and_unload(), save the model in a folder of its own, and give that."
)
_CHECK_THE_BASE = f"Check that base_model_name_or_path in {CONFIG} is what it was trained on."

# With any of these settings, the adapter is more than a product added to the base model's weights.
# peft names most variants `use_*` or `*_config`, so those of its later versions are refused too.
_VARIANT = re.compile(
    r"use_.*|.*_config|lora_bias|layer_replication|target_parameters|trainable_token_indices"
    r"|alora_invocation_tokens|ensure_weight_tying"
)
# These set a scale, or only matter to training or to `init_lora_weights`.
_NO_VARIANT = re.compile(r"use_rslora|(eva|loftq|corda|astra|lora_ga|megatron|runtime)_config")
_INITIALISATIONS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<letter>[AB])(\.default)?(\.weight)?")
_IN_THE_BASE = re.compile(r"\.(base_layer|original_module)(?=\.)")
_IN_THE_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass
class LowRankUpdate:
    """What LoRA adds to one matrix: `scale * up @ down`."""

    down: Float[Tensor, "rank d_in"]
    up: Float[Tensor, "d_out rank"]
    scale: float
    is_transposed: bool = False
    """Whether the matrix is stored as [input, output], as in embeddings and GPT-2's layers."""

    @property
    def shape(self) -> tuple[int, int]:
        d_out, d_in = len(self.up), self.down.shape[1]
        return (d_in, d_out) if self.is_transposed else (d_out, d_in)

    @full_precision()
    def matrix(self) -> Float[Tensor, "rows columns"]:
        product = self.up @ self.down * self.scale
        return product.T if self.is_transposed else product


class Adapter:
    """An adapter's tensors, under the short names of the weights that they change.

    Attributes:
        updates: The low-rank updates.
        overwritten: Tensors that peft writes into the base model, such as trained biases or a
            resized embedding. A weight that is tied to one of them changes with it.
        copies: The tensors of `modules_to_save`, which are tied to nothing.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.name
        try:
            written = (source.folder / CONFIG).read_bytes()
            self.config = json.loads(written)
            kind = self.config["peft_type"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SinklensError(f"{CONFIG} of {self.name} is damaged. Save it again.") from error
        self._check_is_plain_lora(kind)
        # A file that is at hand comes first, since asking for the other fails offline.
        filenames = sorted(_WEIGHTS, key=lambda name: not (source.folder / name).is_file())
        path = next(filter(None, map(source.file, filenames)), None)
        if path is None:
            raise SinklensError(f"{self.name} has {CONFIG} but no {_WEIGHTS[0]}. Save it again.")
        self.digest = hashlib.sha256(written + path.read_bytes()).hexdigest()[:12]
        self.updates: dict[str, LowRankUpdate] = {}
        self.overwritten: dict[str, Tensor] = {}
        self.copies: dict[str, Tensor] = {}
        # These are known once `fit` has seen the base model.
        self._head_names: tuple[str, ...] = ()
        self._vocabulary_shapes: dict[str, tuple[int, ...]] = {}
        with opened(path) as (keys, get):
            tensors = {key: get(key).clone() for key in keys}
        self._classify(tensors)

    @property
    def description(self) -> str:
        rank = self.config.get("r")
        return f"LoRA of rank {rank} on {len(self.updates)} weights ({self.digest})"

    def __contains__(self, name: str) -> bool:
        name = self._known_as(name)
        return name in self.updates or name in self.overwritten or name in self.copies

    def overwrites(self, name: str) -> bool:
        return self._known_as(name) in self.overwritten

    def vocabulary_size(self, embedding_and_heads: tuple[str, ...]) -> int | None:
        """Count the rows of the embedding or head that the adapter stores whole, if it has one."""
        whole = self.overwritten | self.copies
        return next((len(whole[name]) for name in embedding_and_heads if name in whole), None)

    def fit(self, skeleton: Any, embedding: str, heads: tuple[str, ...]) -> None:
        """Match each tensor with its module in the base model, or refuse the adapter.

        Args:
            skeleton: The base model as transformers builds it, with the adapter's vocabulary.
            embedding: The short name of its embedding's weight.
            heads: That of its language-model head, and then others that files have for the head.
        """
        self._head_names = heads
        self.updates = {self._known_as(name): value for name, value in self.updates.items()}
        self.overwritten = {self._known_as(name): value for name, value in self.overwritten.items()}
        self.copies = {self._known_as(name): value for name, value in self.copies.items()}
        modules = {short_name(f"{path}.weight"): layer for path, layer in skeleton.named_modules()}
        for name, update in self.updates.items():
            if name in modules:
                update.is_transposed = self._stores_input_first(modules[name], name)
            # Jamba reads this weight without calling its module, which passes peft's update by.
            if name.endswith("mamba.dt_proj.weight") and update.up.any():
                raise self._refusal(f"changes {name}, where peft applies it only once it is merged")
        shapes = {
            short_name(key): tuple(empty.shape) for key, empty in skeleton.state_dict().items()
        }
        changes: list[tuple[str, Tensor | LowRankUpdate]] = [
            *self.overwritten.items(),
            *self.copies.items(),
            *self.updates.items(),
        ]
        for name, change in changes:
            if name not in shapes:
                raise self._refusal(f"changes {name}, which its base model lacks", _CHECK_THE_BASE)
            if tuple(change.shape) == shapes[name]:
                continue
            if name in (embedding, *heads) and change.shape[1:] == shapes[name][1:]:
                raise self._lacks_resized(name)
            raise self._refusal(
                f"was trained on a {name} of shape {tuple(change.shape)}, but its base model's "
                f"has the shape {shapes[name]}",
                _CHECK_THE_BASE,
            )
        sized_by_vocabulary = (embedding, heads[0], heads[0].replace(".weight", ".bias"))
        if self.vocabulary_size((embedding, *heads)):
            self._vocabulary_shapes = {
                name: shapes[name] for name in sized_by_vocabulary if name in shapes
            }

    def check_stored(self, is_stored: Callable[[str], bool]) -> None:
        """Refuse the adapter if the base model's files have no tensor for one of its changes."""
        for name in (*self.updates, *self.overwritten, *self.copies):
            names = self._head_names if name in self._head_names else (name,)
            if not any(map(is_stored, names)):
                raise self._refusal(
                    f"changes {name}, which its base model's files do not hold under that name"
                )

    def merged(
        self, name: str, stored: Shaped[Tensor, "..."], tied_to: str | None = None
    ) -> Shaped[Tensor, "..."]:
        """Apply the adapter to a stored weight. `tied_to` names a weight that shares its memory."""
        name, weight = self._known_as(name), stored
        if tied_to:
            weight = self.overwritten.get(self._known_as(tied_to), weight)
        weight = self.overwritten.get(name, weight)
        weight = self.copies.get(name, weight)
        if weight.shape != self._vocabulary_shapes.get(name, weight.shape):
            raise self._lacks_resized(name)
        if name not in self.updates:
            return weight
        if weight.shape != self.updates[name].shape:
            raise self._refusal(f"does not fit the stored shape of {name}", _CHECK_THE_BASE)
        return weight + self.updates[name].matrix()

    def _known_as(self, name: str) -> str:
        """Give the head one name. Pythia's is `embed_out` in its files, and `lm_head` to peft."""
        return self._head_names[0] if name in self._head_names else name

    def _check_is_plain_lora(self, kind: str) -> None:
        if kind != "LORA":
            raise self._refusal(f"is not a plain LoRA adapter ({kind})")
        variants = [
            setting
            for setting, value in self.config.items()
            if value and _VARIANT.fullmatch(setting) and not _NO_VARIANT.fullmatch(setting)
        ]
        initialisation = self.config.get("init_lora_weights", True)
        if initialisation not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
            variants.append(f"init_lora_weights={initialisation}")
        if variants:
            raise self._refusal(f"is not a plain LoRA adapter ({', '.join(variants)})")
        if (task := self.config.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            raise self._refusal(
                f"was trained with a head for {task}, and not to predict tokens",
                "Give an adapter of a causal language model.",
            )

    def _classify(self, tensors: dict[str, Tensor]) -> None:
        """Put each tensor among the updates, the overwritten tensors or the copies."""
        factors: dict[str, dict[str, Tensor]] = {}
        if not tensors or any(tensor.numel() == 0 for tensor in tensors.values()):
            raise self._refusal(
                "was saved without its weights, as happens when they are sharded over devices",
                "Gather them, and save it again.",
            )
        for key, tensor in tensors.items():
            path = as_saved(key).removeprefix("base_model.model.")
            if OTHER_TOWERS.match(short_name(path)):
                continue
            name = short_name(_IN_THE_COPY.sub("", _IN_THE_BASE.sub("", path)))
            if factor := _FACTOR.fullmatch(path):
                factors.setdefault(factor["module"], {})[factor["letter"]] = tensor.float()
            elif not _IN_THE_BASE.search(path) and self._is_in_modules_to_save(path):
                self.copies[name] = tensor
            else:
                self.overwritten[name] = tensor
        for module, a_and_b in factors.items():
            self.updates[short_name(f"{module}.weight")] = self._update(module, a_and_b)

    def _is_in_modules_to_save(self, path: str) -> bool:
        """peft copies each module whose path ends in one of these names, with all inside it."""
        return any(f"{name}." in path for name in self.config.get("modules_to_save") or ())

    def _update(self, module: str, factors: dict[str, Tensor]) -> LowRankUpdate:
        if len(factors) < 2:
            raise self._refusal(f"has only one of the two factors for {module}", "Save it again.")
        down, up = factors["A"], factors["B"]
        if down.ndim != 2 or up.ndim != 2:
            raise self._refusal(f"changes {module}, whose weight is not a matrix")
        rank = self._setting_for(module, "rank_pattern", self.config.get("r", 8))
        if not (len(down) == up.shape[1] == rank and self._targets(module)):
            raise self._refusal(
                f"has factors of rank {len(down)} for {module}, which its {CONFIG} does not "
                "call for",
                "The two files do not belong together: save them again.",
            )
        alpha = self._setting_for(module, "alpha_pattern", self.config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return LowRankUpdate(down, up, scale)

    def _setting_for(self, module: str, patterns: str, default: int | float) -> int | float:
        """Look up a module's rank or alpha, which `rank_pattern` or `alpha_pattern` may set."""
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default

    def _targets(self, module: str) -> bool:
        """Whether the config puts LoRA on this module. peft would ignore its factors otherwise."""
        targets = self.config.get("target_modules")
        if _is_among(module, self.config.get("exclude_modules") or []):
            return False
        if not targets or targets == "all-linear":
            return True
        if isinstance(targets, list) and module in targets:
            return True
        layers = self.config.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        if layers and not any(f".{layer}." in module for layer in layers):
            return False
        return _is_among(module, targets)

    def _stores_input_first(self, module: nn.Module, name: str) -> bool:
        # Not from `fan_in_fan_out`: peft sets that anew for each module, and saves its last value.
        is_lookup = type(module) is nn.Embedding or hasattr(module, "embed_scale")
        if isinstance(module, Conv1D) or (isinstance(module, nn.Embedding) and is_lookup):
            return True
        if isinstance(module, nn.Linear):
            return False
        raise self._refusal(f"changes {name} in a {type(module).__name__}, not in a linear layer")

    def _lacks_resized(self, name: str) -> SinklensError:
        return self._refusal(
            f"was trained with a resized vocabulary, but does not hold the resized {name}",
            "Save the resized base model beside it, or merge it with peft's merge_and_unload().",
        )

    def _refusal(self, why: str, fix: str = _MERGE_IT) -> SinklensError:
        return SinklensError(f"The adapter in {self.name} {why}. {fix}")


def _is_among(module: str, names: str | list[str]) -> bool:
    """peft takes one string as a regular expression, and a list as the ends of paths."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)
