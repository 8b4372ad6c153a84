"""The base of every section of a study file. It imports no torch, so a study is read quickly."""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from sinklens.errors import SinklensError

if TYPE_CHECKING:
    from sinklens.engine.server import Server

_T = TypeVar("_T")
_Settings = TypeVar("_Settings", bound="AnalysisSettings")
_UNKEYED = object()

Unkeyed = Annotated[_T, _UNKEYED]
"""Marks a setting that changes no stored number, such as a batch size or a limit on the prompts.

A stored run may go on with another value of it. Every other setting is part of the run's identity.
"""


class Section(BaseModel):
    """Some keys of a study file, with their types and defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def deciding(self) -> dict[str, Any]:
        """Return the settings that decide numbers, as JSON values."""
        fields = type(self).model_fields
        keyed = {name for name, field in fields.items() if _UNKEYED not in field.metadata}
        return self.model_dump(mode="json", include=keyed)


class AnalysisSettings(Section):
    """An analysis's section of a study file. Most need none of these methods."""

    @classmethod
    def checked(cls: type[_Settings], **arguments: Any) -> _Settings:
        """Make the settings from a Python call's arguments, or say which of them is wrong."""
        try:
            return cls(**arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            raise SinklensError(
                f"{problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}."
            ) from error

    def companions(self) -> tuple[str, ...]:
        """Name the other analyses that a study runs whenever it runs this one."""
        return ()

    def remote(self) -> "Server | None":
        """Return the server that runs the model for this analysis, if one does."""
        return None

    def check_size(self, n_prompts: int, n_conditions: int) -> None:
        """Refuse a job that is past a stated limit, before its prompts are tokenised."""
