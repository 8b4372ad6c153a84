"""The parts of a completions server's replies that are read. Other fields are ignored."""

from typing import Any

from pydantic import BaseModel, Field, field_validator


class CutOffReplyError(Exception):
    """The server gave up partway through a reply, so asking again may succeed."""


class ModelCard(BaseModel):
    """A served model. `root` is where it was loaded from, and `parent` is an adapter's base."""

    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class ModelList(BaseModel):
    data: list[ModelCard]


class Tokenized(BaseModel):
    tokens: list[int] | None = None


class SglangSettings(BaseModel):
    """The arguments that SGLang was started with, so its dtype may be "auto"."""

    enable_deterministic_inference: bool | None = None
    dtype: str | None = None
    quantization: str | None = None


class VllmSettings(BaseModel):
    """vLLM's configuration as one line of text, which it gives under VLLM_SERVER_DEV_MODE=1."""

    vllm_config: str = ""


class LlamaCppSettings(BaseModel):
    model_ftype: str | None = None
    """The type of most weights in the GGUF file, such as "F16" or "Q4_K - Medium"."""


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Choice(BaseModel):
    text: str
    finish_reason: str | None
    token_ids: list[int] | None = None

    @field_validator("finish_reason")
    @classmethod
    def _ran_to_its_end(cls, reason: str | None) -> str:
        if reason not in ("stop", "length"):
            raise CutOffReplyError(f"no whole completion; finish_reason: {reason}")
        return reason


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage = Usage()

    @field_validator("usage", mode="before")
    @classmethod
    def _null_tells_nothing(cls, usage: Any) -> Any:
        return {} if usage is None else usage
