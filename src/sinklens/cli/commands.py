"""The commands."""

from pathlib import Path
from typing import Annotated

import typer

from sinklens.cli import options as flag
from sinklens.cli.failures import PARTIAL, fail, plain_messages

app = typer.Typer(
    help="See what meaningless tokens do inside a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def run(
    out: flag.Out,
    study: Annotated[Path | None, typer.Argument(help="A study's TOML file.")] = None,
    model: flag.Model = None,
    revision: flag.Revision = None,
    dtype: flag.Dtype = None,
    device: flag.Device = None,
    prompts: flag.Prompts = None,
    column: flag.Column = None,
    answer_column: flag.AnswerColumn = None,
    split: flag.Split = None,
    subset: flag.Subset = None,
    encoding: flag.Encoding = None,
    delimiter: flag.Delimiter = None,
    limit: flag.Limit = None,
    instruction: flag.Instruction = None,
    filler: flag.FillerText = None,
    filler_tokens: flag.FillerTokens = None,
    filler_kind: flag.FillerKind = None,
    place: flag.Place = None,
    controls: flag.Controls = None,
    analyses: flag.Analyses = None,
    layers: flag.Layers = None,
    heads: flag.Heads = None,
    relations: flag.Relations = None,
    layer_ranges: flag.LayerRanges = None,
    assignments: flag.Assignments = None,
    overwrite: flag.Overwrite = False,
) -> None:
    """Run a study, or resume it, and write its report. Flags override the file."""
    with plain_messages():
        from sinklens.prompts.reading import read_prompts
        from sinklens.study.files import parse_assignment, read_study

        overrides = {
            "model": model,
            "revision": revision,
            "dtype": dtype,
            "device": device,
            "prompts": prompts,
            "column": column,
            "answer_column": answer_column,
            "split": split,
            "subset": subset,
            "encoding": encoding,
            "delimiter": delimiter,
            "limit": limit,
            "instruction": instruction,
            "filler.text": filler,
            "filler.n_tokens": filler_tokens,
            "filler.kind": filler_kind,
            "place": place,
            "controls": flag.names(controls),
            "analyses": flag.names(analyses),
            "layers": flag.layer_list(layers),
            "heads": flag.head_list(heads),
            "relations": relations or None,
            "layer_ranges": flag.range_edges(layer_ranges),
        }
        settings = read_study(study, overrides | dict(map(parse_assignment, assignments or ())))
        questions = read_prompts(settings.prompts, **settings.reading)[: settings.limit]

        from sinklens.study.running import run_study

        typer.echo(f"Report: {run_study(settings, questions, out, overwrite)}")


@app.command()
def suite(
    studies: Annotated[list[Path], typer.Argument(help="The studies' TOML files.")],
    out: flag.Out,
    overwrite: flag.Overwrite = False,
) -> None:
    """Run several studies, and write an index of their reports."""
    with plain_messages():
        from sinklens.study.suites import run_suite

        entries = run_suite(studies, out, overwrite)
    typer.echo(f"Index: {out / 'index.html'}")
    if failures := [f"  {entry.title}: {entry.failure}" for entry in entries if entry.failure]:
        fail("\n".join(["The run is partial. These studies failed:", *failures]), PARTIAL)


@app.command()
def report(
    folder: flag.RunFolder,
    heads: flag.Heads = None,
    layer_ranges: flag.LayerRanges = None,
    labels: Annotated[
        Path | None, typer.Option(help="Draw the census from this sheet's labels.")
    ] = None,
    encoding: flag.Encoding = None,
    delimiter: flag.Delimiter = None,
) -> None:
    """Rebuild a run's report from its stored results, with no model."""
    with plain_messages():
        from sinklens.study.finishing import rebuild_report

        looks = {"heads": flag.head_list(heads), "layer_ranges": flag.range_edges(layer_ranges)}
        page = rebuild_report(folder, looks, labels, encoding=encoding, delimiter=delimiter)
        typer.echo(f"Report: {page}")


@app.command()
def labels(
    folder: flag.RunFolder, out: Annotated[Path, typer.Option(help="The CSV file to write.")]
) -> None:
    """Write a sheet of each head's mappings, to label them yourself."""
    with plain_messages():
        from sinklens.results.labels import write_label_sheet
        from sinklens.study.finishing import stored_census

        write_label_sheet(out, stored_census(folder))
        typer.echo(f"Fill in its type column, then: sinklens report {folder} --labels {out}")


@app.command()
def prompts(
    source: Annotated[str | None, typer.Argument(help="A file or a hub data set.")] = None,
    column: flag.Column = None,
    answer_column: flag.AnswerColumn = None,
    split: flag.Split = None,
    subset: flag.Subset = None,
    encoding: flag.Encoding = None,
    delimiter: flag.Delimiter = None,
) -> None:
    """Print the prompts as they are read, one JSON object a line."""
    with plain_messages():
        from sinklens.prompts.prompt import as_json_lines
        from sinklens.prompts.reading import read_prompts

        read = read_prompts(
            source,
            column=column,
            answer_column=answer_column,
            split=split,
            subset=subset,
            encoding=encoding,
            delimiter=delimiter,
        )
        typer.echo(as_json_lines(read), nl=False)
