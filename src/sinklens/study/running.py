"""Running a study: compute the chunks that its folder lacks, then put them together."""

from pathlib import Path

from tqdm.auto import tqdm

from sinklens.models.blocks import Model
from sinklens.models.loading import build_model
from sinklens.prompts.prompt import Prompt, as_json_lines
from sinklens.results.storage import join_results
from sinklens.study import folder as folders
from sinklens.study.chunks import ChunkStore
from sinklens.study.finishing import finish
from sinklens.study.identity import digest
from sinklens.study.plan import Plan, make_plan
from sinklens.study.settings import Study
from sinklens.study.task import Results, Task


def run_study(study: Study, prompts: list[Prompt], out: Path, overwrite: bool = False) -> Path:
    """Run or resume a study in the folder `out`, and return its report's path."""
    folders.check_input_is_safe(out, study.prompts)
    plan = make_plan(study, prompts)
    manifest = plan.manifest()
    with folders.locked(out, "run", wait=False):
        folders.claim(out, manifest, as_json_lines(prompts), overwrite)
        store = ChunkStore(out, digest(manifest["identity"]))
        _compute_missing(plan, store)
        return finish(out, manifest, dict.fromkeys(manifest["chunks"], store))


def _compute_missing(plan: Plan, store: ChunkStore) -> None:
    model = None
    for task in plan.tasks:
        missing = [name for name in task.chunks if not store.is_sound(name)]
        n_done = len(task.chunks) - len(missing)
        for name in tqdm(missing, task.name, len(task.chunks), initial=n_done, unit="chunk"):
            model = model or build_model(plan.checkpoint)
            earlier = [_results_of(task.after, model, store)] if task.after else []
            store.write(name, task.compute(model, task.chunks[name], *earlier))


def _results_of(task: Task, model: Model, store: ChunkStore) -> Results:
    """Chunks that belong to another shard, and are not there yet, are computed but not stored."""
    return join_results(
        store.read(name) if store.is_sound(name) else task.compute(model, pairs)
        for name, pairs in task.chunks.items()
    )
