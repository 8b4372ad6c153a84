"""The commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sinklens.cli import options as flag
from sinklens.cli.failures import fail, fail_if_partial
from sinklens.cli.options import PANELS, with_flags

if TYPE_CHECKING:
    from sinklens.study.settings.study import Study

Settings = dict[str, Any]

app = typer.Typer(
    help="See what meaningless tokens do inside a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_flags(*PANELS)
def run(
    settings: Settings,
    out: flag.Out,
    studies: flag.Studies = None,
    local: flag.Local = None,
    assignments: flag.Assignments = None,
    checkpoints: flag.Checkpoints = None,
    revisions: flag.Revisions = None,
    shard: flag.Shard = None,
    overwrite: flag.Overwrite = False,
    jobs: flag.Jobs = 1,
    dry_run: flag.DryRun = False,
) -> None:
    """Run, resume or grow a study, and write its report. Several get an index."""
    from sinklens.cli.launching import launch, launch_series

    if checkpoints:
        if "model" in settings or revisions:
            fail("Error: --checkpoints stands in place of --model and --revisions. Give it alone.")
        settings["model"] = str(checkpoints)
    chosen = _read_studies(settings, studies, local, assignments)
    if checkpoints or revisions is not None:
        named = None if revisions is None else flag.names(revisions)
        launch_series(chosen, named, out, shard, overwrite, jobs, dry_run)
    else:
        launch(chosen, out, shard, overwrite, jobs, dry_run)


@app.command()
@with_flags(*PANELS)
def tokens(
    settings: Settings,
    studies: flag.Studies = None,
    local: flag.Local = None,
    assignments: flag.Assignments = None,
    index: Annotated[list[int] | None, typer.Option(help="The prompt to show. Default: 0.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Show ids in place of texts.")] = False,
) -> None:
    """Show each condition's exact tokens, as `run` would make them. No weights are downloaded."""
    from sinklens.cli.launching import show_tokens

    for study in _read_studies(settings, studies, local, assignments).values():
        show_tokens(study, index or [0], ids)


def _read_studies(
    settings: Settings, names: list[str] | None, local: list[str] | None, more: list[str] | None
) -> "dict[str, Study]":
    from sinklens.study.settings.bundled import find_studies
    from sinklens.study.settings.files import read_studies, stand_in

    paths = [path for name in names or () for path in find_studies(name)]
    return stand_in(read_studies(paths, settings | flag.assignments(more or [])), local or ())


@app.command()
@with_flags()
def merge(
    _: Settings,
    folders: Annotated[list[Path], typer.Argument(help="The folder or folders of a run's shards.")],
    out: Annotated[Path | None, typer.Option(help="Where to merge several folders.")] = None,
) -> None:
    """Put a run's shards together, and write its report."""
    from sinklens.cli.launching import say_answers
    from sinklens.study.storage import merging

    if out is None and len(folders) > 1:
        fail("Error: Several folders need a place to be merged in. Give --out.")
    ending = merging.merge(folders, out or folders[0])
    say_answers(out or folders[0])
    typer.echo(f"Report: {ending.report}")
    fail_if_partial(ending.failures)


@app.command()
@with_flags("Report", "encoding", "delimiter")
def report(
    settings: Settings,
    folder: flag.RunFolder,
    labels: Annotated[
        Path | None, typer.Option(help="Draw the census from this sheet's labels, or none.")
    ] = None,
) -> None:
    """Rebuild a run's report from its stored results, with no model. Its options are remembered."""
    from sinklens.cli.launching import say_answers
    from sinklens.results.runs import load_run
    from sinklens.study.reporting import rebuild_report

    reading = {name: settings.pop(name, None) for name in ("encoding", "delimiter")}
    results = load_run(folder)
    page = rebuild_report(folder, results, settings, labels, **reading)
    say_answers(folder, results)
    typer.echo(f"Report: {page}")


@app.command()
@with_flags("Report")
def figures(
    settings: Settings,
    folder: flag.RunFolder,
    out: Annotated[Path | None, typer.Option(help="Default: figures/ in the run.")] = None,
    format: Annotated[str, typer.Option(help="pdf, svg or png.")] = "pdf",
    width: Annotated[
        float | None, typer.Option(help="In inches. Default: 3.3, or 6.75 for wide figures.")
    ] = None,
) -> None:
    """Write every figure of a run as a file for a paper, and every table as LaTeX."""
    from sinklens.report.export import write_figures
    from sinklens.results.runs import load_run, read_manifest
    from sinklens.study.reporting import as_shown

    manifest = read_manifest(folder)
    manifest["report"] = manifest.get("report", {}) | settings
    results, looks = as_shown(manifest, load_run(folder))
    files = write_figures(out or folder / "figures", *results, format=format, width=width, **looks)
    typer.echo(f"{len(files)} files in {out or folder / 'figures'}, described in captions.txt")


@app.command()
@with_flags()
def compare(
    _: Settings,
    folders: Annotated[
        list[Path], typer.Argument(help="Runs. The others are set against the first.")
    ],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("comparison.html"),
) -> None:
    """Set runs side by side, with paired differences where their prompts are the same."""
    from sinklens.cli.launching import compare_folders

    compare_folders(folders, out)


@app.command()
@with_flags()
def labels(
    _: Settings,
    folder: flag.RunFolder,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
) -> None:
    """Write a sheet of each head's mappings, to label them yourself."""
    from sinklens.results.labels import write_label_sheet
    from sinklens.results.runs import load_run
    from sinklens.study.reporting import stored_census

    write_label_sheet(out, stored_census(folder, load_run(folder)))
    typer.echo(f"Fill in its type column, then: sinklens report {folder} --labels {out}")


@app.command()
@with_flags("Reading")
def prompts(
    settings: Settings,
    source: Annotated[str | None, typer.Argument(help="A file or a hub data set.")] = None,
) -> None:
    """Print the prompts as they are read, one JSON object a line."""
    from sinklens.prompts.prompt import as_json_lines
    from sinklens.prompts.reading.prompts import read_prompts

    typer.echo(as_json_lines(read_prompts(source, **settings)), nl=False)
