"""Train a toy Llama for a minute or two, and draw its loss beside its sinks.

It is a toy: under a million weights, on the bytes of the short text that comes with sinklens.
It shows how to take the curves, and says nothing of when a real model's sinks form.

python examples/watch_training.py    # writes training.html
"""

from tempfile import TemporaryDirectory

import pandas as pd
import plotly.express as px
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import sinklens as sl

BOS, N_TOKENS, N_STEPS = 256, 64, 800


def windows_of(text, stride):
    """Cut the text's bytes into windows, each of which starts with the BOS."""
    pieces = torch.tensor(list(text.encode())).unfold(0, N_TOKENS - 1, stride)
    return torch.nn.functional.pad(pieces, (1, 0), value=BOS)


text = sl.read_text()
held_out = windows_of(text[-1000:], stride=N_TOKENS)[:8]
examples = [{"input_ids": ids, "labels": ids} for ids in windows_of(text[:-1000], stride=1)]

set_seed(0)
config = LlamaConfig(
    vocab_size=BOS + 1,
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=4,
    num_attention_heads=4,
    bos_token_id=BOS,
    eos_token_id=BOS,
)
with TemporaryDirectory() as scratch:
    arguments = TrainingArguments(
        scratch,
        max_steps=N_STEPS,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        warmup_steps=50,
        weight_decay=0.1,
        logging_steps=20,
        logging_first_step=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        LlamaForCausalLM(config),
        arguments,
        train_dataset=examples,
        callbacks=[sl.SinkCallback(held_out)],
    )
    trainer.train()

history = pd.DataFrame(trainer.state.log_history).set_index("step")
curves = history.filter(regex="^loss$|^sinks/").dropna(how="all")
print(curves.iloc[[0, len(curves) // 2, -1]].T.round(3))

figure = px.line(curves, facet_col="variable", facet_col_wrap=3, facet_col_spacing=0.06)
figure.update_yaxes(matches=None, showticklabels=True, rangemode="tozero", title=None)
figure.for_each_annotation(lambda title: title.update(text=title.text.removeprefix("variable=")))
figure.update_layout(title="A toy Llama in training", showlegend=False, template="plotly_white")
figure.write_html("training.html")
