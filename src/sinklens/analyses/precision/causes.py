"""Where each module's input peaks, and whether a sink is there."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import xarray as xr
from jaxtyping import Bool

from sinklens.analyses.audit.analysis import first_token_neurons
from sinklens.analyses.audit.survey import survey_sinks
from sinklens.errors import Undefined
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import storable, token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.sink_audit import LEAST_SHARE
from sinklens.results.variables import Variable

VARIABLES = [
    Variable("peak", "module", "largest size of an input", summary=True),
    Variable("peak_position", "module", "that token's position", -1),
    Variable("peak_token", "module", "that token", ""),
    Variable("peak_channel", "module", "its channel", -1),
    Variable("peak_is_sink", "module", "whether that token is a sink", 0),
    Variable("peak_without_sinks", "module", "largest size at any other token"),
    Variable("median_peak", "module", "median over tokens of the largest size"),
]
NEURON_VARIABLES = [
    Variable("sink_neuron_layer", "rank", "layer of each neuron that makes the sink", -1),
    Variable("sink_neuron", "rank", "its number", -1),
]


def find_sinks(
    model: Model, windows: Sequence[Pair], seed: int
) -> tuple[Bool[np.ndarray, "window token"], xr.Dataset]:
    """Return which tokens are sinks, and the neurons that make the first one, as an audit does."""
    survey = survey_sinks(model, windows, seed)
    rates = survey["token_sink_rate"].values
    is_sink = np.zeros((len(windows), len(windows[0].plain_ids)), bool)
    is_sink[:, : rates.shape[1]] = rates >= LEAST_SHARE
    with suppress(Undefined):
        for traced in first_token_neurons(model, windows[0], survey, seed).values():
            neurons = ResultBuilder(NEURON_VARIABLES, rank=traced["rank"].values.tolist())
            neurons.put("sink_neuron_layer", traced["first_token_neuron_layer"].values)
            neurons.put("sink_neuron", traced["first_token_neuron"].values)
            return is_sink, neurons.dataset({})
    return is_sink, xr.Dataset()


def describe_peaks(
    peaks: xr.Dataset, windows: Sequence[Pair], is_sink: Bool[np.ndarray, "window token"]
) -> xr.Dataset:
    """Reduce what `input_peaks` found in these windows to `VARIABLES`."""
    sizes = peaks["size"].transpose("module", "prompt", "token").values
    channels = peaks["channel"].transpose("module", "prompt", "token").values
    rows, positions = np.divmod(sizes.reshape(len(sizes), -1).argmax(1), sizes.shape[2])
    texts = [token_texts(window.tokenizer, window.plain_ids) for window in windows]
    tokens = [storable(texts[row][at]) for row, at in zip(rows, positions, strict=True)]
    result = ResultBuilder(VARIABLES, module=peaks["module"].values.tolist())
    result.put("peak", sizes.max((1, 2)))
    result.put("peak_position", positions)
    result.put("peak_token", np.array(tokens, object))
    result.put("peak_channel", channels[np.arange(len(sizes)), rows, positions])
    result.put("peak_is_sink", is_sink[rows, positions])
    result.put("peak_without_sinks", sizes[:, ~is_sink].max(1))
    result.put("median_peak", np.median(sizes, (1, 2)))
    return result.dataset({})
