"""The report's section on function types."""

import math

import xarray as xr

from sinklens.report.blocks import Block, Chart, LayerRanges, Options, Results, Section, Table
from sinklens.report.census.bars import PATTERNS, PUBLISHED, labeller, type_bars, with_share
from sinklens.report.census.ranges import type_counts
from sinklens.report.census.types import tally, type_map
from sinklens.report.estimates import count
from sinklens.results.labels import FUNCTION_TYPES, Agreement, label_agreement

_TYPES = (
    "A head's type is what its weights map a token to. General: something defined for any string, "
    "such as itself. Language: an inflection, affix, pronoun, continuation or translation. "
    "Semantic: something that takes knowledge of the world or of meaning. Unnatural: a clear "
    "pattern with no recognisable function."
)


def _findings(results: Results) -> list[str]:
    census = results["census"]
    types = census["function_type"]
    source, agreement = labeller(census), ""
    if "classifier_type" in census:
        agreement = f"; sinklens's classifier {_agrees(label_agreement(census))}"
    return [
        f"Among {count(int((types != '').sum()), 'head')} {source}, the function types are "
        f"{tally(types, PATTERNS)}, and {int((types == 'none').sum()):,} with no pattern"
        f"{agreement}."
    ]


def _agrees(agreement: Agreement) -> str:
    kappa = "undefined" if math.isnan(agreement.kappa) else f"{agreement.kappa:.2f}"
    return f"agrees on {agreement.share:.0%} of them (Cohen's kappa {kappa})"


def _blocks(results: Results, options: Options) -> list[Block]:
    census = results["census"]
    blocks: list[Block] = [
        Chart(
            "Head types by layer range",
            f"{_TYPES} Segments give the number of heads and their share of the bar's n; heads "
            "with no pattern (none) are counted but left out of the bars. [a, b) is layers a to "
            "b − 1. The right panel is a different measurement: people labelled a sample of "
            "another model's heads, and its counts are recovered from the published percentages. "
            "Compare shares, not counts.",
            type_bars(census, options.layer_ranges),
        ),
        _counts(census, options.layer_ranges),
        Chart(
            "Type of each head",
            f"Function types, {labeller(census)}. Click a cell to see the evidence for that head "
            "below.",
            type_map(census),
        ),
    ]
    return [*blocks, _confusion(census)] if "classifier_type" in census else blocks


def _counts(census: xr.Dataset, layer_ranges: LayerRanges) -> Table:
    counts = type_counts(census, layer_ranges)
    rows = [_row(label, counts.sel(range=label)) for label in counts["range"].values.tolist()]
    rows += [
        _row("All ranges", counts.sum("range")),
        _row("Pythia 6.9B, published sample", PUBLISHED.sum("range")),
    ]
    n_labelled = int((census["function_type"] != "").sum())
    n_outside = n_labelled - int(counts.sum())
    n_heads = int(census.attrs["n_layers"] * census.attrs["n_heads"])
    covered = "all" if n_labelled == n_heads else f"the {n_labelled:,} labelled"
    return Table(
        "Counts of head types",
        "Percentages are of the heads with a pattern. "
        f"The counts cover {covered} of the model's {count(n_heads, 'head')}"
        + (f", less {n_outside:,} outside the ranges." if n_outside else ".")
        + " The last row is a different measurement (Elhelo and Geva 2024).",
        ["Layers", *PATTERNS, "With a pattern", "none"],
        rows,
    )


def _row(label: str, counts: xr.DataArray) -> list[object]:
    heads = counts.sel(type=PATTERNS).values.tolist()
    none = int(counts.sel(type="none")) if "none" in counts["type"] else "not given"
    return [label, *(with_share(n, sum(heads)) for n in heads), sum(heads), none]


def _confusion(census: xr.Dataset) -> Table:
    agreement = label_agreement(census)
    recall = {
        name: "no heads" if math.isnan(share) else f"{share:.0%}"
        for name, share in agreement.recall.items()
    }
    return Table(
        "Agreement with the classifier",
        f"Rows are the types of {count(agreement.n_heads, 'head')} {labeller(census)}, and columns "
        f"those given by sinklens's classifier, which {_agrees(agreement)}. Recall is the share "
        "of a row that the classifier finds.",
        ["Label", *FUNCTION_TYPES, "Recall"],
        [[name, *agreement.confusion.loc[name], recall[name]] for name in FUNCTION_TYPES],
    )


CENSUS = Section("Head types", ("census",), _blocks, _findings)
