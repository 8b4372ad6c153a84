"""Generation on an OpenAI-compatible completions server, such as vLLM, SGLang or llama.cpp.

Prompts are sent as token ids, so the server reads exactly the tokens of a pair. Before the first,
it is checked to hold the same model and tokenizer. Every sampling setting is sent, and a reply that
shows a cut prompt, an early stop or an ignored seed is refused.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

import urllib3
from pydantic import BaseModel, ValidationError

from sinklens.engine.server_replies import (
    Completion,
    CutOffReplyError,
    LlamaCppSettings,
    ModelCard,
    ModelList,
    SglangSettings,
    Tokenized,
    VllmSettings,
)
from sinklens.engine.stopping import before_stop_strings
from sinklens.errors import SinklensError, warn
from sinklens.models.checkpoints.source import hub_id
from sinklens.prompts.tokens import encode_text

KEY_VARIABLE = "SINKLENS_API_KEY"
_RETRY = urllib3.Retry(
    total=4,
    backoff_factor=1,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
    respect_retry_after_header=False,
)
_TIMEOUT = urllib3.Timeout(connect=10, read=1800)
# A server takes what it is not sent from its own defaults. The last is llama.cpp's spelling.
_PLAIN_SAMPLING = {"top_k": -1, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_PLAIN_SAMPLING |= {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
_EXACT_TOKENS = {
    "add_special_tokens": False,
    "skip_special_tokens": False,
    "return_token_ids": True,
}
_UNQUANTISED_GGUF = re.compile(r"(.+?)(?:[-._]b?fp?(?:16|32))?\.gguf")
# Every training run has folders of these names, so they tell no model from another.
_TRAINING_STAGE = re.compile(
    r"(?:(?:checkpoint|ckpt|global|step|epoch|iter|final|last|best|merged|model|output|hf)|[-_\d])+"
)
_DTYPE_SPELLINGS = {
    **dict.fromkeys(("half", "F16"), "float16"),
    **dict.fromkeys(("float", "all F32"), "float32"),
    "BF16": "bfloat16",
    "auto": "unknown",
}
_PROBE = "What is 12 + 345? The café's pens cost $6.50.\nAnswer: / . -"

_Reply = TypeVar("_Reply", bound=BaseModel)


class _Served(NamedTuple):
    """A model that passed `Server.check`, with the text of its tokenizer's added tokens by id."""

    card: ModelCard
    added_tokens: dict[int, str]


@dataclass(frozen=True)
class Server:
    """Where `measure_behaviour` sends its prompts. A key is read from SINKLENS_API_KEY.

    Args:
        url: Such as "http://localhost:8000", with or without "/v1".
        model: The name that it serves the model under, where that is not the model's own.
        concurrency: How many requests are open at once.
    """

    url: str
    model: str | None = None
    concurrency: int = 8

    def __post_init__(self) -> None:
        # The message leaves the address out, since it may hold a key.
        if not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s@?#]*)?", self.url):
            raise SinklensError(
                "Give the server as http://host:port, with no user, password or query. A key goes "
                f"in the environment variable {KEY_VARIABLE}."
            )
        if self.concurrency not in range(1, 1025):
            raise SinklensError(f"concurrency must be from 1 to 1,024; got {self.concurrency!r}.")

    def check_revision(self, revision: str | None) -> None:
        """Refuse a revision of the model, unless the user has said which served model it is."""
        if revision not in (None, "main") and not self.model:
            raise SinklensError(
                f"A server does not say which revision it holds, so its answers cannot be stored "
                f"as those of {revision}. Serve that revision under a name of its own, and give "
                "the name as behaviour.server_model (Server(url, model=...) in Python)."
            )

    def check(self, name: str, tokenizer: Any) -> dict[str, str]:
        """Refuse another model or tokenizer than these, and say what is served."""
        cards = self._ask("v1/models", ModelList).data
        if self.model:
            card = next((card for card in cards if card.id == self.model), None)
        else:
            card = _card_of(name, cards)
        if card is None:
            raise SinklensError(
                f"{self.url} serves {', '.join(card.id for card in cards) or 'no model'}, not "
                f"{self.model or name}. If one of those is this model, name it as "
                "behaviour.server_model (Server(url, model=...) in Python)."
            )
        # Asked for an adapter by its name alone, SGLang answers with the base model.
        served = (
            f"{card.parent}:{card.id}" if card.owned_by == "sglang" and card.parent else card.id
        )
        how = self._check_tokenizer(served, list(encode_text(tokenizer, _PROBE)))
        added_tokens = {index: text for text, index in tokenizer.get_added_vocab().items()}
        self._checked[served] = _Served(card, added_tokens)
        return {
            "server": self.url,
            "server_model": served,
            "server_tokenizer": how,
            "dtype": self._dtype(card),
        }

    def _dtype(self, card: ModelCard) -> str:
        """Return the precision that the server says it has, or "unknown"."""
        dtype = quantization = None
        # A proxy may refuse these paths, which generation does not need.
        with suppress(SinklensError):
            if card.owned_by == "vllm":
                config = self._ask("server_info", VllmSettings, is_optional=True).vllm_config
                said = dict(re.findall(r"\b(dtype|quantization)=(?:torch\.)?([\w-]+)", config))
                dtype, quantization = said.get("dtype"), said.get("quantization")
            elif card.owned_by == "sglang":
                settings = self._sglang_settings()
                dtype, quantization = settings.dtype, settings.quantization
            elif card.owned_by == "llamacpp":
                dtype = self._ask("props", LlamaCppSettings, is_optional=True).model_ftype
        dtype = _DTYPE_SPELLINGS.get(dtype, dtype) if dtype else "unknown"
        return dtype if quantization in (None, "None") else f"{dtype}, quantised by {quantization}"

    def _sglang_settings(self) -> SglangSettings:
        settings = self._ask("server_info", SglangSettings, is_optional=True)
        if settings.model_fields_set:
            return settings
        # This is its name in older releases.
        return self._ask("get_server_info", SglangSettings, is_optional=True)

    def _check_tokenizer(self, served: str, ours: list[int]) -> str:
        """Refuse a server that does not give `ours` for the probe, and say how it was checked."""
        body = {"model": served, "prompt": _PROBE, "add_special_tokens": False}
        llama_cpp_body = {"content": _PROBE, "add_special": False}
        theirs = self._ask("tokenize", Tokenized, body | llama_cpp_body, is_optional=True).tokens
        if theirs is not None:
            agrees, how = theirs == ours, "gives a test sentence the same ids"
        else:
            reply = self._ask("v1/completions", Completion, body | {"max_tokens": 1})
            n_read = reply.usage.prompt_tokens
            # It may add a BOS.
            agrees = n_read is None or n_read - len(ours) in (0, 1)
            how = "not checked" if n_read is None else "gives a test sentence as many tokens"
            warn(f"{self.url} has no /tokenize, so its tokenizer could not be checked id by id.")
        if not agrees:
            raise SinklensError(
                f"The tokenizer of {served} on {self.url} is not this model's, so it would read "
                "other text in our token ids. Serve the same checkpoint."
            )
        return how

    def complete(
        self,
        served: str,
        ids: Sequence[int],
        stop: Collection[int],
        stop_strings: Sequence[str] = (),
        **sampling: Any,
    ) -> dict[str, Any]:
        """Generate once, and return the text, its length, whether it finished, and any ids.

        `served` is the name that `check` returned. The generation finishes at a token in `stop` or
        at one of `stop_strings`, and its text leaves that out.
        """
        card, added_tokens = self._checked.get(served) or _Served(ModelCard(id=served), {})
        body: dict[str, Any] = {
            "model": served,
            "prompt": list(ids),
            "stop_token_ids": sorted(stop),
        }
        endings = list(stop_strings)
        if card.owned_by == "llamacpp":
            # Without --special it drops special tokens, such as gpt-oss's channels, unless they
            # are named here. It ignores stop_token_ids, so it is told those tokens' text.
            body["preserved_tokens"] = [
                text for text in added_tokens.values() if not re.search("reserved|unused", text)
            ]
            endings += [added_tokens[index] for index in sorted(stop) if index in added_tokens]
        if card.owned_by == "sglang" and sampling.get("temperature"):
            self._check_sglang_seeds(served)
        if endings:
            body["stop"] = endings
        body |= _EXACT_TOKENS | _PLAIN_SAMPLING | sampling
        reply = self._ask("v1/completions", Completion, body)
        choice, n_tokens = reply.choices[0], reply.usage.completion_tokens
        if reply.usage.prompt_tokens not in (None, len(ids)):
            raise SinklensError(
                f"{self.url} read {reply.usage.prompt_tokens} tokens of a prompt of {len(ids)}, so "
                "it cuts prompts or adds to them. Start it with a longer context."
            )
        # A server may leave the stop string in the text, or write on past it.
        text = before_stop_strings(choice.text, endings)
        finished = choice.finish_reason == "stop" or text != choice.text
        if not finished and n_tokens is not None and n_tokens < sampling["max_tokens"]:
            raise SinklensError(
                f"{self.url} stopped after {n_tokens} of {sampling['max_tokens']} new tokens. "
                f"{_why_it_stopped_early(card, len(ids) + n_tokens)}, or lower max_new_tokens."
            )
        return {
            "generation": text,
            "generated_ids": (choice.token_ids or [-1])[: sampling["max_tokens"]],
            "finished": finished,
            "n_tokens": -1 if n_tokens is None else n_tokens,
        }

    def _check_sglang_seeds(self, served: str) -> None:
        """Refuse to sample unless the seed that the result records is the one that is used."""
        if served in self._takes_seeds:
            return
        if not self._sglang_settings().enable_deterministic_inference:
            raise SinklensError(
                f"SGLang on {self.url} would ignore the seed. Start it with "
                "--enable-deterministic-inference, or use a temperature of 0."
            )
        # Some releases then give every request one fixed seed, which makes all samples the same.
        body = {"model": served, "prompt": _PROBE, "temperature": 2.0, "max_tokens": 32}
        body |= _PLAIN_SAMPLING | {"top_p": 1.0, "ignore_eos": True}
        first, second = (
            self._ask("v1/completions", Completion, body | {"seed": seed}).choices[0].text
            for seed in (1, 2)
        )
        if first == second:
            raise SinklensError(
                f"SGLang on {self.url} samples the same text whatever the seed. Upgrade it, or use "
                "a temperature of 0."
            )
        self._takes_seeds.add(served)

    @cached_property
    def _checked(self) -> dict[str, _Served]:
        return {}

    @cached_property
    def _takes_seeds(self) -> set[str]:
        return set()

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        return urllib3.PoolManager(maxsize=self.concurrency, timeout=_TIMEOUT)

    def _ask(
        self, path: str, reply_type: type[_Reply], body: Any = None, is_optional: bool = False
    ) -> _Reply:
        """Return the server's reply, or an empty one if it lacks a path that is optional."""
        url = re.sub(r"(/v1((/chat)?/completions)?)?/*$", "", self.url) + f"/{path}"
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        fix = "Check the server and its address"
        try:
            response = self._request(url, reply_type, body, headers)
            if isinstance(response, BaseModel):
                return response
            if is_optional and response.status in (400, 404, 405, 422, 501):
                return reply_type()
            why = f"status {response.status}: {response.data.decode(errors='replace')}"
            fix = f"Set {KEY_VARIABLE}" if response.status in (401, 403) else "Check the server"
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or "as a whole"
            why = (
                f"its reply has an unexpected shape, {field}: {fault['msg']}; got {fault['input']}"
            )
            fix = "Check that it is an OpenAI-compatible completions server"
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            why = str(getattr(error, "reason", error))
        why = " ".join((why.replace(key, "[key]") if key else why).split())[:300]
        raise SinklensError(f"{url} failed ({why}). {fix}; the same command then resumes.")

    def _request(
        self, url: str, reply_type: type[_Reply], body: Any, headers: dict[str, str]
    ) -> _Reply | urllib3.BaseHTTPResponse:
        """Return the parsed reply, or the response if its status is not 200.

        urllib3 retries what fails in transit, but cannot tell that a reply's content is cut off.
        """
        method, retries = "POST" if body else "GET", _RETRY
        while True:
            response = self._pool.request(
                method, url, json=body, headers=headers, redirect=False, retries=retries
            )
            if response.status != 200:
                return response
            try:
                return _parse(response.data, reply_type)
            except CutOffReplyError as error:
                retries = (response.retries or retries).increment(method, url, error=error)
                retries.sleep()


def _parse(content: bytes, reply_type: type[_Reply]) -> _Reply:
    try:
        reply = json.loads(content)
    except ValueError as error:
        if content.lstrip()[:1] in (b"", b"{"):
            raise CutOffReplyError(f"its reply is cut off after {len(content)} bytes") from error
        raise ValueError(f"its reply is not JSON: {content.decode(errors='replace')}") from error
    return reply_type.model_validate(reply)


def _card_of(name: str, cards: Sequence[ModelCard]) -> ModelCard | None:
    """Find the served model with this name, or else one loaded from it, or else its GGUF file."""
    exact = [card for card in cards if _is_same_model(name, card.id)]
    exact += [card for card in cards if card.root and _is_same_model(name, card.root)]
    if exact:
        return exact[0]
    # llama.cpp lists a converted file, whose name holds no owner or folder of the model's.
    last_part = PurePath(name).name.casefold()
    files = [
        card
        for card in cards
        if (file := _UNQUANTISED_GGUF.fullmatch(PureWindowsPath(card.id).name.casefold()))
        and last_part in (file[1], file[0].removesuffix(".gguf"))
    ]
    return files[0] if len(files) == 1 and not _TRAINING_STAGE.fullmatch(last_part) else None


def _is_same_model(name: str, listed: str) -> bool:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return PurePath(listed) in (PurePath(name), folder.absolute(), folder.resolve())
    return listed.casefold() in (name.casefold(), hub_id(name).casefold())


def _why_it_stopped_early(card: ModelCard, n_in_context: int) -> str:
    capped = (
        "vLLM caps them at max_new_tokens of the model's generation_config.json: start it with "
        "--generation-config vllm"
    )
    out_of_context = "It ran out of context: start it with more"
    if card.owned_by in ("llamacpp", "sglang"):
        return "It ran out of context, or has a limit of its own on new tokens: raise that"
    if card.max_model_len is None:
        return f"Its context may be too short, or {capped}"
    return out_of_context if n_in_context >= card.max_model_len - 1 else capped
