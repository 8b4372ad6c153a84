"""The commands."""

from pathlib import Path
from typing import Annotated

import typer

from sinklens.cli import options as flag
from sinklens.cli.failures import fail, plain_messages

app = typer.Typer(
    help="See what meaningless tokens do inside a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def run(
    out: flag.Out,
    studies: Annotated[
        list[str] | None,
        typer.Argument(help="Study files, a folder of them, or bundled names like gpt2 and paper."),
    ] = None,
    model: flag.Model = None,
    revision: flag.Revision = None,
    dtype: flag.Dtype = None,
    device: flag.Device = None,
    max_memory: flag.MaxMemory = None,
    local: flag.Local = None,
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
    shard: flag.Shard = None,
    overwrite: flag.Overwrite = False,
) -> None:
    """Run or resume a study, and write its report. Several get an index. Flags override files."""
    with plain_messages():
        from sinklens.cli.launching import launch
        from sinklens.study.bundled import find_studies
        from sinklens.study.files import parse_assignment, read_studies, stand_in

        overrides = {
            "model": model,
            "revision": revision,
            "dtype": dtype,
            "device": device,
            "max_memory": max_memory,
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
        overrides |= dict(map(parse_assignment, assignments or ()))
        paths = [path for name in studies or () for path in find_studies(name)]
        launch(stand_in(read_studies(paths, overrides), local or ()), out, shard, overwrite)


@app.command()
def merge(
    folders: Annotated[list[Path], typer.Argument(help="The folder or folders of a run's shards.")],
    out: Annotated[Path | None, typer.Option(help="Where to merge several folders.")] = None,
) -> None:
    """Put a run's shards together, and write its report."""
    with plain_messages():
        from sinklens.study import merging

        if out is None and len(folders) > 1:
            fail("Error: Several folders need a place to be merged in. Give --out.")
        typer.echo(f"Report: {merging.merge(folders, out or folders[0])}")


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
        from sinklens.study.reporting import rebuild_report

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
        from sinklens.study.reporting import stored_census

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
