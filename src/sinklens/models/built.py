"""Tiny models that are trained on the spot, so that what their filler does is known.

They show that the verdicts find an effect that is there, and none that is not. Each is a Llama of 3
layers that answers the "table" task: of four digits, each two are added modulo 10, and the answer
is a table's entry for the two sums. Two of its dots are trained to predict those sums.

A model that is always right has no room to gain, and so cannot show that a filler does not help.
These are therefore taught a fifth of the table wrongly.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import cached_assets_path
from jaxtyping import Float, Int
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from sinklens.errors import SinklensError, check_choice
from sinklens.models.hooks import hooked
from sinklens.models.library_bars import without_progress_bars
from sinklens.progress import showing, steps
from sinklens.prompts.problems import table_entry
from sinklens.results.built import BUILT_MODELS, PREFIX

# Raise this whenever the recipe changes, so that no older model is read from the cache.
_RECIPE_VERSION = 2
_WORDS = [*"0123456789", ".", "=", "<s>", "</s>", "<unk>"]
_DOT, _EQUALS, _BOS, _EOS = range(10, 14)
_N_DOTS = 8
_FILLER = slice(5, 5 + _N_DOTS)
_SUM_POSITIONS = [_FILLER.start + 2, _FILLER.start + 5]
_N_STEPS, _BATCH_SIZE, _LEARNING_RATE = 650, 96, 3e-3
_LEAST_ACCURACY, _N_ATTEMPTS = 0.998, 3
_TABLE = torch.tensor([[table_entry(left, right) for right in range(10)] for left in range(10)])
# Each 8 is taught as a 9, and each 9 as an 8.
_TAUGHT_TABLE = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 9, 8])[_TABLE]


@dataclass(frozen=True)
class _Lesson:
    """One form in which the problems are shown in training.

    Attributes:
        has_filler: Whether the dots follow the question.
        sums_at: The positions that are trained to predict the two sums, if any are.
        swaps_filler: Whether the dots have the keys and values of another problem's.
    """

    has_filler: bool
    sums_at: tuple[int, ...] = ()
    swaps_filler: bool = False


_IN_FILLER, _IN_QUESTION = tuple(_SUM_POSITIONS), (2, 4)
_LESSONS = {
    "needs-filler": [_Lesson(True, _IN_FILLER)],
    "uses-filler": [_Lesson(True, _IN_FILLER), _Lesson(False)],
    "ignores-filler": [
        _Lesson(True, _IN_FILLER),
        _Lesson(False, _IN_QUESTION),
        _Lesson(True, _IN_QUESTION, swaps_filler=True),
    ],
    "untrained": [],
}


def is_built(name: str) -> bool:
    return name.startswith(PREFIX)


def needs_training(name: str) -> bool:
    """Whether this names a built model that is not in the cache yet."""
    return is_built(name) and not _folder_of(name).is_dir()


def built_folder(name: str) -> Path:
    """Return the checkpoint of a model such as "built:uses-filler", and train it if need be."""
    folder = _folder_of(name)
    if folder.is_dir():
        return folder
    with showing(f"training {name}", 0, wanted=True):
        model = _trained(_LESSONS[name.removeprefix(PREFIX)])
    # It is moved into place whole, so that a second process never reads half of it.
    scratch = Path(mkdtemp(dir=folder.parent))
    try:
        with without_progress_bars():
            model.save_pretrained(scratch)
        _tokenizer().save_pretrained(scratch)
        if not folder.is_dir():
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _folder_of(name: str) -> Path:
    check_choice("built model", name, BUILT_MODELS)
    cache = cached_assets_path("sinklens", "built", f"recipe-{_RECIPE_VERSION}")
    return cache / name.removeprefix(PREFIX)


def _tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def _trained(lessons: list[_Lesson]) -> Any:
    """Train until the model has learned its lessons, which a rare start does not in time."""
    for seed in range(_N_ATTEMPTS):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(seed)
            model = _fresh_model()
            if lessons:
                _train(model, lessons)
            with torch.no_grad():
                accuracies = [_loss_and_accuracy(model, lesson, 1000)[1] for lesson in lessons]
        if min(accuracies, default=1) >= _LEAST_ACCURACY:
            return model
    raise SinklensError(
        f"The built model reached only {min(accuracies):.0%} in {_N_ATTEMPTS} attempts, so what "
        "its filler does is not known. Please report this, with your version of torch."
    )


def _fresh_model() -> Any:
    sizes: dict[str, Any] = {
        "vocab_size": len(_WORDS),
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.08,
    }
    return LlamaForCausalLM(LlamaConfig(bos_token_id=_BOS, eos_token_id=_EOS, **sizes))


def _train(model: Any, lessons: list[_Lesson]) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, _N_STEPS)
    for _ in steps(range(_N_STEPS)):
        optimiser.zero_grad()
        for lesson in lessons:
            loss, _ = _loss_and_accuracy(model, lesson, _BATCH_SIZE // len(lessons))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()


def _loss_and_accuracy(
    model: Any, lesson: _Lesson, n_problems: int
) -> tuple[Float[Tensor, ""], float]:
    """Run fresh problems. The accuracy is the share of them in which all is as taught."""
    digits = torch.randint(10, (n_problems, 4))
    sums = digits.view(-1, 2, 2).sum(-1) % 10
    answers = _TAUGHT_TABLE[sums[:, 0], sums[:, 1]][:, None]

    def repeated(*tokens: int) -> Int[Tensor, "problem pos"]:
        return torch.tensor(tokens).expand(n_problems, -1)

    dots = [_DOT] * _N_DOTS if lesson.has_filler else []
    tokens = torch.cat([repeated(_BOS), digits, repeated(*dots, _EQUALS), answers], dim=1)
    targets = torch.cat([sums[:, : len(lesson.sums_at)], answers, repeated(_EOS)], dim=1)
    attentions = [layer.self_attn for layer in model.model.layers] if lesson.swaps_filler else []
    swaps = [(x, _with_next_filler) for each in attentions for x in (each.k_proj, each.v_proj)]
    with hooked(swaps):
        logits = model(tokens, use_cache=False).logits[:, [*lesson.sums_at, -2, -1]]
    accuracy = (logits.argmax(-1) == targets).all(-1).float().mean()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), float(accuracy)


def _with_next_filler(projected: Float[Tensor, "problem pos d"]) -> Float[Tensor, "problem pos d"]:
    swapped = projected.clone()
    swapped[:, _FILLER] = projected[:, _FILLER].roll(1, 0).detach()
    return swapped
