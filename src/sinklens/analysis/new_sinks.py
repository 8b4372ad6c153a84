"""Question tokens that are sinks only when something is put before the question.

A token counts as a sink if, after some block, its residual norm is 4 times the question's median.
Attention alone would not do: the last tokens have few queries, and any of them can look like one.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sinklens.analysis.inputs import prompt_labels
from sinklens.models.blocks import Model
from sinklens.models.streams import Rows
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import token_texts
from sinklens.results.tables import Table

NORM_RATIO = 4
# So that a token on either side of the threshold is not taken for a change.
_LEAST_GROWTH = 2
_SLOTS = 8
_DETAILS = {
    "norm": "its residual norm",
    "plain_norm": "its residual norm in the plain run",
    "attention": "attention from later tokens, mean of heads, in its strongest layer",
    "plain_attention": "the same in the plain run",
}


class NewSinks:
    def __init__(self, model: Model, pairs: Sequence[Pair], conditions: Sequence[str]) -> None:
        self.model, self.pairs, self.conditions = model, pairs, conditions
        self.prompts = prompt_labels(pairs)
        self.received: dict[tuple[int, str], np.ndarray] = {}
        self.history: dict[tuple[int, str], dict[int, np.ndarray]] = defaultdict(dict)
        self.table = table = Table(prompt=self.prompts, condition=conditions, slot=range(_SLOTS))
        slots = "prompt condition slot"
        table.declare("n_new_sinks", "prompt condition", "question tokens that became sinks")
        table.declare("new_sink_token", slots, "the token, largest norm first", "")
        table.declare("new_sink_index", slots, "its place among the question tokens", -1)
        table.declare("new_sink_layer", slots, "the layer after which its norm stands out most", -1)
        for name, long_name in _DETAILS.items():
            table.declare(f"new_sink_{name}", slots, long_name, summary="no")

    def add_attention(self, row: int, condition: str, rows: Rows) -> None:
        total = self.received.setdefault((row, condition), np.zeros(len(self.pairs[row].question)))
        from_later = rows.pattern.mean(0).tril(rows.queries.start - 1).sum(0)[rows.filler.stop :]
        total[: len(from_later)] += from_later.cpu().numpy()

    def finish_layer(
        self, row: int, layer: int, condition: str, question: Float[np.ndarray, "query d_model"]
    ) -> None:
        norms = np.linalg.norm(question, axis=-1)
        n_later = np.arange(len(norms))[::-1].clip(min=1)
        attention = self.received.pop((row, condition)) / n_later
        self.history[row, condition][layer] = np.stack([norms, norms / np.median(norms), attention])

    def finish(self, row: int) -> None:
        layers = list(self.history[row, "plain"])
        runs = {
            name: np.stack(list(self.history.pop((row, name)).values()), axis=1)
            for name in self.conditions
        }
        plain_norms, plain_ratios, plain_attention = runs["plain"]
        for condition, (norms, ratios, attention) in runs.items():
            peak = ratios.argmax(0), np.arange(ratios.shape[1])
            is_new = (ratios[peak] >= NORM_RATIO) & (plain_ratios.max(0) < NORM_RATIO)
            is_new &= ratios[peak] >= _LEAST_GROWTH * plain_ratios[peak]
            cell = {"prompt": self.prompts[row], "condition": condition}
            self.table.put("n_new_sinks", is_new.sum(), **cell)
            found = sorted(np.flatnonzero(is_new), key=lambda index: -norms[peak][index])[:_SLOTS]
            if not found:
                continue
            tokens = token_texts(self.model.tokenizer, [self.pairs[row].question[i] for i in found])
            details = {
                "token": np.array(tokens, object),
                "index": found,
                "layer": np.array(layers)[peak[0][found]],
                "norm": norms[peak][found],
                "plain_norm": plain_norms[peak][found],
                "attention": attention.max(0)[found],
                "plain_attention": plain_attention.max(0)[found],
            }
            for name, values in details.items():
                self.table.put(f"new_sink_{name}", values, **cell)
