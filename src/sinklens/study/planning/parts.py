"""What a study's names stand for: its analyses and conditions, built in or the user's own."""

from dataclasses import dataclass, field

from sinklens.analyses import NAMES
from sinklens.analyses.base.conditions import Condition, as_conditions
from sinklens.analyses.base.declaration import Analysis, declared
from sinklens.analyses.base.settings import AnalysisSettings
from sinklens.analyses.base.user_analyses import UserAnalysis
from sinklens.errors import SinklensError, check_choice
from sinklens.study.settings import user_code
from sinklens.study.settings.sections import read_sections
from sinklens.study.settings.study import Study
from sinklens.study.settings.user_code import UserCode
from sinklens.study.storage.merging import DERIVED_RESULTS


@dataclass
class StudyParts:
    """The parts of a study, once any files of the user's have been run.

    Attributes:
        settings: The section of every analysis by its name, also of those that were not chosen.
        analyses: The chosen analyses by name.
        controls: The conditions besides plain and filled.
        analysis_files: The file that each of the user's analyses came from.
        control_files: The files that the user's conditions came from.
    """

    settings: dict[str, AnalysisSettings]
    analyses: dict[str, Analysis] = field(default_factory=dict)
    controls: list[Condition] = field(default_factory=list)
    analysis_files: dict[str, UserCode] = field(default_factory=dict)
    control_files: list[UserCode] = field(default_factory=list)

    @property
    def is_remote(self) -> bool:
        """Whether servers do all of the work, so that no weight is read."""
        return all(self.settings[name].remote() for name in self.analyses)


def find_parts(study: Study) -> StudyParts:
    parts = StudyParts(read_sections(study))
    chosen = set(study.analyses) & set(NAMES)
    chosen |= {companion for name in chosen for companion in parts.settings[name].companions()}
    for name in NAMES:
        if name in chosen:
            _add_built_in(parts, name, chosen)
    for name in study.analyses:
        if name not in NAMES:
            _add_user_analyses(parts, name, study)
    for name in study.options:
        if name in NAMES:
            raise SinklensError(
                f"{name} is built in, so its settings are {name}.KEY, and not options.{name}.KEY."
            )
        check_choice("analysis of your own, in options,", name, parts.analysis_files)

    controls: list[str | Condition] = []
    for name in study.controls:
        if user_code.split_name(name):
            parts.control_files.append(user_code.load(name, Condition, "a sinklens.Condition"))
            controls += parts.control_files[-1].found
        else:
            controls.append(name)
    parts.controls = as_conditions(controls)
    return parts


def _add_built_in(parts: StudyParts, name: str, chosen: set[str]) -> None:
    """Add an analysis, after the chosen ones whose results it reads."""
    analysis = declared(name)
    for earlier in analysis.reads:
        if earlier in chosen:
            _add_built_in(parts, earlier, chosen)
    parts.analyses[name] = analysis


def _add_user_analyses(parts: StudyParts, text: str, study: Study) -> None:
    code = user_code.load(text, UserAnalysis, "an analysis, made with @sinklens.analysis")
    built_in = {result for name in NAMES for result in declared(name).results} | {*DERIVED_RESULTS}
    for analysis in code.found:
        name = analysis.name
        # Each result is a file of its name, and some file systems ignore case.
        if name.lower() in built_in:
            raise SinklensError(f"{name} in {text} is a built-in result's name. Rename it.")
        if name.lower() in map(str.lower, parts.analyses):
            raise SinklensError(f"Two of the analyses are named {name}. Rename one.")
        parts.analyses[name] = analysis.using(**study.options.get(name, {})).declaration()
        parts.settings[name], parts.analysis_files[name] = AnalysisSettings(), code
