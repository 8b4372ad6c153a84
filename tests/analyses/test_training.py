"""`sink_metrics` and `SinkCallback`, and `wrap_model` on a model that is being trained."""

import json
import math
import os
import subprocess
import sys
import weakref
from copy import deepcopy
from pathlib import Path
from types import MethodType

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from scipy.stats import kurtosis
from torch._dynamo.testing import CompileCounter
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb

import sinklens as sl
from sinklens.analyses.audit.survey import survey_sinks
from sinklens.models.wrapped.model import layers_of
from tests.families import RELEASED_SHAPES, save_released
from tests.tiny import config_of, save_with_sink, tokenizer_of

# As long as two heads are wide, so that other tensors have a pattern's shape.
IDS = torch.randint(3, 500, (3, 16), generator=torch.Generator().manual_seed(0))
LOGGED = [
    f"sinks/{name}"
    for name in (
        "sink_rate",
        "first_token_attention",
        "peak_activation",
        "peak_to_median",
        "kurtosis",
    )
]
QUICK = ("GPT-2", "Gemma 3", "gpt-oss", "Qwen3.5", "GPT-J", "XGLM")


def make(family="llama", attention="sdpa", **changes):
    """A model in train mode, with dropout, and with weights that make some heads' sinks."""
    torch.manual_seed(0)
    config = config_of(family, **{"attention_dropout": 0.5, "initializer_range": 0.3} | changes)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


@torch.no_grad()
def by_hand(model, sequences=IDS):
    """The metrics from transformers' own attentions, a sequence at a time."""
    model = deepcopy(model).eval()
    layers = model.get_submodule(layers_of(model))
    outputs = {layer: [] for layer in layers}

    def keep(layer, args, output):
        hidden = output[0] if isinstance(output, tuple | list) else output
        outputs[layer].append(hidden.double().flatten().numpy())

    for layer in layers:
        layer.register_forward_hook(keep)
    scores = []
    for ids in sequences:
        patterns = model(input_ids=ids[None], output_attentions=True, use_cache=False).attentions
        patterns = [pattern for pattern in patterns if pattern is not None]
        scores.append(torch.cat(patterns, dim=1)[0, :, :, 0].double().mean(-1).numpy())
    blocks = [np.concatenate(pieces) for pieces in outputs.values()]
    sizes = np.abs(max(blocks, key=lambda block: np.abs(block).max()))
    metrics = {
        "sink_rate": np.mean(np.array(scores) > 0.3),
        "first_token_attention": np.mean(scores),
        "peak_activation": sizes.max(),
        "peak_to_median": sizes.max() / np.quantile(sizes, 0.5, method="higher"),
        "kurtosis": np.mean([kurtosis(block, fisher=False) for block in blocks]),
    }
    return pytest.approx(metrics, rel=2e-4)


@pytest.fixture(scope="module")
def expected():
    return by_hand(make(attention="eager"))


def test_the_metrics_are_plain_floats_and_equal_those_by_hand(expected):
    metrics = sl.sink_metrics(make(), IDS)
    assert metrics == expected
    assert {type(value) for value in metrics.values()} == {float}
    assert 0 < metrics["sink_rate"] < 1


def test_the_sink_rate_is_the_audits_of_gu_et_al(tmp_path):
    reference = save_with_sink(tmp_path)
    model = sl.load_model(tmp_path, device="cpu")
    windows = sl.make_windows(model, n_tokens=64, limit=2)
    rate = sl.sink_metrics(reference, [window.plain_ids for window in windows])["sink_rate"]
    assert rate == pytest.approx(float(survey_sinks(model, windows, seed=0)["gu_sink_rate"].mean()))
    assert rate >= 1 / 3


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in RELEASED_SHAPES
    ],
)
def test_every_family_with_padding_on_the_left(name, tmp_path):
    model = save_released(name, tmp_path)
    ids = torch.cat([IDS[:2], IDS[1:]], dim=1)
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    assert sl.sink_metrics(model.train(), ids, mask) == by_hand(model, [ids[0], ids[1, 5:]])


def compiled_in_place(model, backend="eager"):
    model.compile(backend=backend)
    return model


def compiled_by_block(model, backend="eager"):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer, backend=backend)
    return model


def compiled_forward(model, backend="eager"):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def compiled(model, backend="eager"):
    return torch.compile(model, backend=backend)


def mixed_precision(model):
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        return Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def checkpointed(model):
    model.activation_checkpointing_enable()
    return model


def named(attention):
    def rename(model):
        model.config._attn_implementation = attention
        return model

    rename.__name__ = attention
    return rename


def with_copied_layer(model):
    """The copy has a config of its own."""
    model.model.layers[1] = deepcopy(model.model.layers[1])
    return model


def parametrised(model):
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.up_proj)
    return model


def with_patched_method(model):
    def forward(self, *args, **kwargs):
        return LlamaAttention.forward(self, *args, **kwargs)

    attention = model.model.layers[1].self_attn
    attention.forward = MethodType(forward, attention)
    return model


def all_at_once(model):
    return compiled(torch.nn.DataParallel(compiled_forward(mixed_precision(checkpointed(model)))))


def by_region(model):
    return compile_regions(mixed_precision(model), backend="eager")


@pytest.mark.parametrize(
    "prepare",
    [
        *(compiled, compiled_in_place, compiled_by_block, compiled_forward, by_region),
        *(mixed_precision, checkpointed, all_at_once, with_copied_layer, parametrised),
        with_patched_method,
        *map(named, ("flex_attention", "flash_attention_2", "kernels-community/flash-attn3")),
    ],
)
def test_however_it_is_prepared_for_training(prepare, expected):
    with torch.autocast("cpu", torch.bfloat16):
        assert sl.sink_metrics(prepare(make()), IDS) == expected


def test_half_precision_weights():
    model = make(attention="eager").bfloat16()
    assert sl.sink_metrics(model, IDS) == pytest.approx(by_hand(model).expected, rel=0.02)


def with_lora(model, **options):
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5, **options
    )
    return peft.get_peft_model(model, config)


def test_an_adapter_acts_unless_it_is_disabled(expected):
    model = with_lora(make(attention="eager"))
    assert sl.sink_metrics(model, IDS) == by_hand(deepcopy(model).merge_and_unload())
    assert sl.sink_metrics(model, IDS) != expected
    with model.disable_adapter():
        assert sl.sink_metrics(model, IDS) == expected


def sigmoid_attention(module, query, key, value, attention_mask, scaling, **_):
    key, value = (part.repeat_interleave(module.num_key_value_groups, 1) for part in (key, value))
    pattern = (query @ key.mT * scaling).sigmoid().tril()
    return (pattern @ value).transpose(1, 2), pattern


def test_a_registered_attention_function_is_not_taken_for_the_softmax(monkeypatch, expected):
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sigmoid", sigmoid_attention)
    model = make(attention="sigmoid")
    assert sl.sink_metrics(model, IDS) == by_hand(model)
    assert sl.sink_metrics(model, IDS) != expected
    with pytest.raises(sl.SinklensError, match="attention function, 'sigmoid'"):
        sl.wrap_model(model, tokenizer_of("llama"))


@pytest.mark.parametrize("kernel", ["fused", "softmax", "opaque"])
def test_a_layer_of_the_users_that_returns_no_pattern(kernel, expected):
    class OwnAttention(LlamaAttention):
        def forward(self, hidden_states, position_embeddings, **_):
            query, key, value = (
                projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
                for projection in (self.q_proj, self.k_proj, self.v_proj)
            )
            query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
            key, value = (
                part.repeat_interleave(self.num_key_value_groups, 1) for part in (key, value)
            )
            future = torch.full((16, 16), -torch.inf).triu(1)
            if kernel == "fused":
                z = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            elif kernel == "softmax":
                z = (query @ key.mT * self.scaling + future).softmax(-1) @ value
            else:
                z = value
            return self.o_proj(z.transpose(1, 2).flatten(2)), torch.ones(3, 4, 16, 16)

    model = make()
    model.model.layers[1].self_attn.__class__ = OwnAttention
    if kernel == "opaque":
        with pytest.raises(sl.SinklensError, match="OwnAttention in layer 1 shows no"):
            sl.sink_metrics(model, IDS)
    else:
        assert sl.sink_metrics(model, IDS) == expected


def test_the_model_is_left_as_it_was():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = make(rope_parameters=rope, max_position_embeddings=8)
    model.model.layers[0].eval()
    model.model.norm.register_forward_hook(lambda *call: call[2] + torch.rand(()))
    model(IDS[:, :8], labels=IDS[:, :8]).loss.backward()

    def state():
        tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
        tensors += [weight.grad for weight in model.parameters()]
        modules = [
            (module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
            for module in model.modules()
        ]
        return [tensor.tolist() for tensor in tensors], modules, model.config._attn_implementation

    before = state()
    sl.sink_metrics(model, IDS)
    assert state() == before


@pytest.mark.parametrize(
    "prepare",
    [
        compiled_by_block,
        *(
            pytest.param(way, marks=pytest.mark.slow)
            for way in (compiled, compiled_in_place, compiled_forward)
        ),
    ],
)
def test_the_training_step_is_not_compiled_again(prepare):
    torch.compiler.reset()
    counter = CompileCounter()
    model = prepare(make(num_hidden_layers=1), counter)
    model(IDS, use_cache=False).logits.sum().backward()
    n_compiled = counter.frame_count
    sl.sink_metrics(model, IDS[:2, :12])
    model(IDS, use_cache=False).logits.sum().backward()
    assert counter.frame_count == n_compiled > 0


@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_one_layers_pattern_is_held_at_a_time(family):
    model = make(family, "eager", output_attentions=True)
    patterns, n_held = [], []

    def count(module, args, output):
        patterns.append(weakref.ref(output[1].untyped_storage()))
        n_held.append(sum(pattern() is not None for pattern in patterns))

    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_hook(count)
    sl.sink_metrics(model, IDS)
    assert n_held == [1, 1, 1]


def test_padding_is_left_out_in_every_form():
    model = make("gpt2", "eager", pad_token_id=1)
    sequences = [IDS[0], IDS[1, 4:], IDS[2, :11]]
    padded = IDS.clone()
    padded[1, :4] = padded[2, 11:] = 1
    mask, unpadded = padded != 1, by_hand(model, sequences)
    assert sl.sink_metrics(model, IDS, mask) == unpadded
    assert sl.sink_metrics(model, padded.numpy().astype(np.uint16)) == unpadded
    assert sl.sink_metrics(model, [ids.tolist() for ids in sequences]) == unpadded
    encoding = hf.BatchEncoding({"input_ids": IDS.tolist(), "attention_mask": mask.tolist()})
    assert sl.sink_metrics(model, encoding) == unpadded
    assert sl.sink_metrics(model, IDS[0]) == by_hand(model, IDS[:1])


@pytest.mark.parametrize("pad", [None, 2])
def test_one_eos_is_text_and_several_need_a_mask(pad):
    model, ids = make(attention="eager", pad_token_id=pad), IDS.clone()
    ids[:, 0] = ids[:, -1] = 2
    assert sl.sink_metrics(model, ids) == by_hand(model, ids)
    ids[1, 1] = 2
    with pytest.raises(sl.SinklensError, match="Give attention_mask"):
        sl.sink_metrics(model, ids)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_diverged_model_gives_nan(layer, value):
    model = make()
    model.model.layers[layer].mlp.down_proj.weight.data[0, 0] = value
    assert all(map(math.isnan, sl.sink_metrics(model, IDS).values()))


@pytest.mark.parametrize(
    ("ids", "mask", "cause"),
    [
        ("Some text", None, "sequence of numbers"),
        ([], None, "sequence of numbers"),
        (IDS[None], None, "sequence of numbers"),
        ({"text": IDS}, None, "sequence of numbers"),
        (IDS.float(), None, "whole numbers"),
        (-IDS, None, "tokens are 0 to 519"),
        (IDS, torch.ones(3, 4), "a 1 or a 0"),
        (IDS, torch.zeros_like(IDS), "nothing but padding"),
        (IDS.repeat(1, 40), None, "only 512 positions"),
    ],
)
def test_bad_ids_are_refused(ids, mask, cause):
    with pytest.raises(sl.SinklensError, match=cause):
        sl.sink_metrics(make("gpt2"), ids, mask)


def test_a_short_sequence_is_warned_of():
    with pytest.warns(sl.SinklensWarning, match="9 tokens"):
        sl.sink_metrics(make(), IDS[:, :9])


def test_what_cannot_be_right_is_refused_with_its_cause():
    partitioned, replaced = make(), make()
    partitioned.lm_head.weight.ds_id = 0
    forward = replaced.model.forward
    replaced.model.forward = MethodType(lambda _, **given: forward(**given), replaced.model)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, cause in (
        (partitioned, "sharded"),
        (replaced, "model was replaced by a function that holds"),
        (compiled(peft.get_peft_model(make(), prompt)), "prompt tuning"),
        (torch.nn.Linear(2, 2), "a Linear"),
    ):
        with pytest.raises(sl.SinklensError, match=cause):
            sl.sink_metrics(model, IDS)
        with pytest.raises(sl.SinklensError, match=cause):
            sl.wrap_model(model, tokenizer_of("llama"))


def test_the_analyses_follow_a_wrapped_model_as_it_trains():
    adapted = with_lora(make(num_hidden_layers=2), trainable_token_indices=[*range(100)])
    tokenizer = tokenizer_of("llama")
    plain = deepcopy(adapted)
    compiled_by_block(adapted.get_base_model())
    model = sl.wrap_model(all_at_once(adapted), tokenizer)
    for trained in (adapted, plain):
        for weight in trained.parameters():
            if weight.requires_grad:
                weight.data *= 1.5
    merged = sl.wrap_model(plain.merge_and_unload(), tokenizer)
    pairs = sl.make_pairs(merged, ["What is 2 + 3?"], sl.Filler(" /", 3))
    for measure, variable in ((sl.measure_sinks, "filler_weighted_mass"), (sl.patch_heads, "kl")):
        np.testing.assert_allclose(
            measure(model, pairs)[variable], measure(merged, pairs)[variable], atol=1e-5
        )
    assert model.linears() == merged.linears()
    assert adapted.training
    assert all(weight.grad is None for weight in adapted.parameters())


class Reporter(hf.TrainerCallback):
    """Stands where the Trainer puts TensorBoard, and writes what it is given as that does."""

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            with Path(args.output_dir, "reported.jsonl").open("a") as file:
                print(json.dumps(logs | {"step": state.global_step}), file=file)


def train(folder, callbacks, model=None, **options):
    settings = {"max_steps": 4, "logging_steps": 2, "learning_rate": 0.01, "report_to": "reporter"}
    settings |= {"per_device_train_batch_size": 1, "save_strategy": "no", "use_cpu": True}
    examples = [{"input_ids": ids, "labels": ids} for ids in IDS]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(INTEGRATION_TO_CALLBACK, "reporter", Reporter)
        arguments = hf.TrainingArguments(str(folder), disable_tqdm=True, **settings | options)
        trainer = hf.Trainer(
            model or make(),
            arguments,
            train_dataset=examples,
            eval_dataset=examples,
            callbacks=callbacks,
        )
        trainer.train()
    return trainer


def reported(folder):
    lines = map(json.loads, Path(folder, "reported.jsonl").read_text().splitlines())
    return [line for line in lines if LOGGED[0] in line]


@pytest.fixture
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("fresh_accelerator")
def test_the_callback_logs_with_the_loss_and_changes_nothing(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "activation_checkpointing": True}
    watched = train(tmp_path, [sl.SinkCallback(IDS)], **options)
    plain = train(tmp_path / "plain", [], **options)
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
    lines = reported(tmp_path)
    assert [line["step"] for line in lines] == [2, 4]
    assert lines == [line for line in watched.state.log_history if "loss" in line]
    assert [lines[-1][name] for name in LOGGED] == [*sl.sink_metrics(plain.model, IDS).values()]


@pytest.mark.usefixtures("fresh_accelerator")
def test_a_nan_is_logged_and_bad_ids_are_refused_at_the_start(tmp_path):
    model = make()
    model.model.embed_tokens.weight.data[:] = math.nan
    train(tmp_path, [sl.SinkCallback(IDS)], model)
    assert [math.isnan(line[LOGGED[0]]) for line in reported(tmp_path)] == [True, True]
    with pytest.raises(sl.SinklensError, match="tokens are"):
        train(tmp_path, [sl.SinkCallback(IDS + 600)], logging_steps=100)


@pytest.mark.slow
def test_two_cpu_ranks_log_once_and_do_not_hang(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [*launcher, *rendezvous, "-m", "tests.analyses.test_training", tmp_path]
    subprocess.run(words, check=True, timeout=600, cwd=Path(__file__).parents[2])
    assert [line["step"] for line in reported(tmp_path)] == [2, 4]


def on_each_rank(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    trainer = train(folder, [sl.SinkCallback(IDS)], ddp_backend="gloo")
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    # One rank alone may measure, as in a loop of one's own.
    if os.environ["RANK"] == "0":
        metrics = sl.sink_metrics(trainer.model_wrapped, IDS)
        assert [reported(folder)[-1][name] for name in LOGGED] == [*metrics.values()]
        assert sl.wrap_model(trainer.model_wrapped, tokenizer_of("llama")).original is trainer.model
    with pytest.raises(sl.SinklensError, match="sharded"):
        sl.sink_metrics(fully_shard(make(), mesh=init_device_mesh("cpu", (2,))), IDS)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    on_each_rank(sys.argv[1])
