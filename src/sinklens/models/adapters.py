"""A LoRA adapter as peft saves one, merged into each weight as it is read."""

import hashlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import torch
from jaxtyping import Shaped
from torch import Tensor

from sinklens.errors import SinklensError
from sinklens.models.source import Source
from sinklens.models.tensors import opened, short_name

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# With any of these, the adapter is more than a product added to the base model's weights.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "arrow_config"),
    *("target_parameters", "trainable_token_indices", "alora_invocation_tokens"),
    "ensure_weight_tying",
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")


class Adapter:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        try:
            written = (source.folder / CONFIG).read_bytes()
            self.config = config = json.loads(written)
            kind = config["peft_type"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SinklensError(f"{CONFIG} of {self.name} is damaged. Save it again.") from error
        variants = [kind] * (kind != "LORA") + [name for name in _VARIANTS if config.get(name)]
        if (start := config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            variants.append(f"init_lora_weights={start}")
        if variants:
            raise self._refusal(f"is not a plain LoRA adapter ({', '.join(variants)})")
        path = next(filter(None, map(source.file, _WEIGHTS)), None)
        if path is None:
            raise SinklensError(f"{self.name} has {CONFIG} but no {_WEIGHTS[0]}. Save it again.")
        self.digest = hashlib.sha256(written + path.read_bytes()).hexdigest()[:12]
        self.whole: dict[str, Tensor] = {}
        """Tensors that it stores whole, such as those of `modules_to_save`."""
        self.factors: dict[str, dict[str, Tensor]] = {}
        self._transposed: set[str] = set()
        self._read(path)

    def _read(self, path: Path) -> None:
        with opened(path) as (keys, get):
            for key in keys:
                full = key.removeprefix("base_model.model.")
                if match := _FACTOR.fullmatch(full):
                    own = self.factors.setdefault(name := short_name(f"{match[1]}.weight"), {})
                    # Embeddings and GPT-2's layers store [input, output].
                    if match[2] or (self.config.get("fan_in_fan_out") and "lm_head" not in name):
                        self._transposed.add(name)
                    own[match[3]] = get(key).float()
                    if match[3] == "A":
                        own["scale"] = torch.tensor(self._scale(match[1], len(own["A"])))
                else:
                    self.whole[short_name(full.replace(".base_layer", ""))] = get(key).clone()

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    @property
    def description(self) -> str:
        return f"LoRA of rank {self.config.get('r')} on {len(self.factors)} weights ({self.digest})"

    def __contains__(self, name: str) -> bool:
        return name in self.whole or name in self.factors

    def check_fits(self, has: Callable[[str], bool]) -> None:
        for name in (*self.factors, *self.whole):
            if not has(name) or len(self.factors.get(name, "ABs")) < 3:
                raise self._refusal(f"changes {name}, which does not fit its base model")

    def merged(self, name: str, stored: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
        weight = self.whole.get(name, stored)
        if not (own := self.factors.get(name)):
            return weight
        change = own["B"] @ own["A"] * own["scale"]
        change = change.T if name in self._transposed else change
        if change.shape != weight.shape:
            raise self._refusal(f"does not have the shape of its base model's {name}")
        return weight + change

    def _refusal(self, why: str) -> SinklensError:
        return SinklensError(
            f"The adapter in {self.name} {why}. Merge it with peft's merge_and_unload(), save the "
            "model in a folder of its own, and give that."
        )
