"""What the lens reads in a filler when no intermediate is known: leads to follow, with no test."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from sinklens.analyses.base.inputs import prompt_labels
from sinklens.engine.residuals import block_outputs
from sinklens.models.backend_choice import backend_for
from sinklens.models.logit_lens import logit_lens
from sinklens.models.model import Model
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import storable, token_texts
from sinklens.results.builder import ResultBuilder
from sinklens.results.variables import Variable

_N_TOKENS = 5
_ranked = partial(Variable, dims="prompt rank", summary=False, optional=True)
TOP_TOKEN_VARIABLES = [
    _ranked("top_token", title="a token that the lens reads more here than elsewhere", fill=""),
    _ranked("top_excess", title="its probability, less the mean over prompts"),
    _ranked("top_layer", title="the layer where that is largest", fill=-1),
    _ranked("top_position", title="the filler position where that is largest", fill=-1),
    Variable("question", "prompt", "the question", "", optional=True),
]


def top_tokens(
    model: Model, pairs: Sequence[Pair], layers: Sequence[int], positions: Sequence[int]
) -> xr.Dataset:
    """List each prompt's tokens whose lens probability is furthest above the mean over prompts.

    Without that mean taken away, every prompt would list the filler's own token.
    """
    lens = logit_lens(model)
    places = [[pair.in_filler(position) for position in positions] for pair in pairs]
    found: list[dict[int, tuple[float, int, int]]] = [{} for _ in pairs]
    for layer, outputs in block_outputs(backend_for(model), pairs, places, layers):
        for position, residuals in zip(positions, outputs, strict=True):
            probabilities = lens(residuals).softmax(-1)
            top = (probabilities - probabilities.mean(0)).topk(_N_TOKENS)
            rows = zip(found, top.indices.tolist(), top.values.tolist(), strict=True)
            for best, tokens, excesses in rows:
                for token, excess in zip(tokens, excesses, strict=True):
                    cell = (excess, layer, position)
                    best[token] = max(best.get(token, cell), cell)

    labels = prompt_labels(pairs)
    result = ResultBuilder(TOP_TOKEN_VARIABLES, prompt=labels, rank=range(_N_TOKENS))
    for label, pair, best in zip(labels, pairs, found, strict=True):
        result.put("question", storable(pair.prompt.question), prompt=label)
        tokens = sorted(best, key=best.__getitem__, reverse=True)[:_N_TOKENS]
        texts = np.array(token_texts(model.tokenizer, tokens), object)
        result.put("top_token", texts, prompt=label)
        columns = zip(*(best[token] for token in tokens), strict=True)
        for name, column in zip(("top_excess", "top_layer", "top_position"), columns, strict=True):
            result.put(name, column, prompt=label)
    return result.dataset({})
