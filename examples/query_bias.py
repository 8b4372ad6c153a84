"""GPT-2's first-token sink depends on its query bias (Ran-Milo et al., arXiv 2604.14722).

python examples/query_bias.py texts.jsonl    # texts of 40 tokens
"""

import sys

import sinklens as sl

model = sl.load_model("openai-community/gpt2")
texts = sl.read_prompts(sys.argv[1])
pairs = sl.make_pairs(model, texts, sl.Filler(n_tokens=0), template="{filler}{question}", bos=False)


@sl.analysis
def sink_mass(view):
    """Attention on the first token, from the tokens at positions 20 to 39."""
    return view.pattern[:, 20:40, 0].mean(-1)


def drop_bias(query, hook):
    return query - model.blocks[hook.layer()].attn.b_Q


no_bias = sl.Condition("no_query_bias", hooks=[(lambda name: name.endswith("hook_q"), drop_bias)])
result = sl.measure(model, pairs, sink_mass, layers=range(3, 11), controls=[no_bias])
print(result["sink_mass"].mean(["prompt", "layer", "head"]).to_series())
