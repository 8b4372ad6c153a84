"""Corpora in every form, against the tokenizer's own ids for the whole text."""

import csv
import gzip
import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import datasets
import fsspec
import pytest
import tokenizers
import transformers

import sinklens as sl
from sinklens.study.settings.study import Study
from tests.tiny import tokenizer_of

CASES = Path(__file__).parents[1] / "data" / "cases"
STORIES = (CASES / "stories.txt").read_text().strip().split("\n<|endoftext|>\n")
LINES = ["", " = Weirs = \n", "", " A weir is a low wall, across a river . \n", "", " NA \n"]


def model_with(tokenizer):
    cfg = SimpleNamespace(n_ctx=512, d_vocab=len(tokenizer), original_architecture="Qwen2")
    return SimpleNamespace(cfg=cfg, tokenizer=tokenizer)


@pytest.fixture
def model():
    return model_with(tokenizer_of("llama"))


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def cut(ids, length=8):
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


def windows_of(model, text, length=8, **options):
    return [window.plain_ids for window in sl.make_windows(model, text, length, **options)]


def saved(rows, path):
    dataset = datasets.Dataset.from_dict({"text": rows})
    if ".jsonl" in path.name:
        with fsspec.open(path, "wt", compression="infer") as file:
            file.writelines(json.dumps(row) + "\n" for row in dataset)
    elif path.suffix == ".json":
        path.write_text(json.dumps({"data": list(dataset)}, indent=1))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([("id", "text"), *enumerate(rows)])
    elif path.suffix == ".parquet":
        dataset.to_parquet(path)
    else:
        dataset.save_to_disk(path)
    return next(path.glob("*.arrow")) if path.name == "arrow" else path


@pytest.mark.parametrize(
    "name",
    ["a.json", "a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.csv", "a.parquet", "arrow", "saved"],
)
@pytest.mark.parametrize(("rows", "between"), [(STORIES, "<|end|>"), (LINES, "\n\n")])
def test_documents_and_lines_give_one_result_in_every_form(model, tmp_path, name, rows, between):
    path = saved(rows, tmp_path / name)
    expected = cut(ids_of(model, between.join(rows)))
    for source in (path, sl.read_text(path), rows, datasets.Dataset.from_dict({"text": rows})):
        assert windows_of(model, source) == expected


def test_a_folder_is_its_files_and_its_path_is_not_recorded(model, tmp_path):
    for name, text in zip(["a.txt", "b.txt.gz", "c/[d].txt"], STORIES, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        stored = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
        (tmp_path / name).write_bytes(stored)
    (tmp_path / "README.md").write_text("Three stories.")
    assert windows_of(model, tmp_path) == cut(ids_of(model, "<|end|>".join(STORIES)))
    said = sl.make_windows(model, tmp_path)[0].settings["text_read"]
    assert said == f"the files in {tmp_path.name}, from the start"


def test_the_end_of_a_text_is_one_token_even_where_the_eos_ends_a_turn(model):
    model.tokenizer.add_special_tokens({"additional_special_tokens": ["<|endoftext|>"]})
    model, path = model_with(model.tokenizer), CASES / "stories.txt"
    assert windows_of(model, path) == cut(ids_of(model, path.read_text()))
    assert windows_of(model, STORIES) == cut(ids_of(model, "<|endoftext|>".join(STORIES)))
    (window,) = sl.make_windows(model, "It ends in <|end|>.")
    assert model.tokenizer.eos_token_id not in window.plain_ids


@pytest.mark.parametrize("name", ["wiki_00", "wiki.txt", "wiki[1].jsonl"])
@pytest.mark.parametrize("column", [None, "title"])
def test_json_lines_are_documents_under_any_name(model, tmp_path, name, column):
    (tmp_path / name).write_text(stored := (CASES / "wiki_00").read_text())
    texts = [json.loads(line)[column or "text"] for line in stored.splitlines()]
    read = sl.read_text(tmp_path / name, column=column)
    assert windows_of(model, read) == cut(ids_of(model, "<|end|>".join(texts)))


@pytest.mark.parametrize("name", ["chat-log.jsonl", "prompt-and-messages.jsonl"])
def test_conversations_go_through_the_chat_template(model, name):
    chats = [json.loads(line)["messages"] for line in (CASES / name).read_text().splitlines()]
    written = model.tokenizer.apply_chat_template(chats, tokenize=False)
    assert windows_of(model, CASES / name) == cut(ids_of(model, "<|end|>".join(written)))
    assert windows_of(model, CASES / name, bos=True)[0].count(model.tokenizer.bos_token_id) == 1
    with pytest.raises(sl.SinklensError, match="no chat template"):
        sl.make_windows(model_with(tokenizer_of("gpt2")), CASES / name)


@pytest.mark.parametrize("space", [" ", ""])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_streamed_text_has_the_tokens_of_the_whole(model, kind, space):
    text = 4 * sl.read_text().replace(" ", space)
    if kind == "sentencepiece":
        trained = tokenizers.SentencePieceBPETokenizer()
        trained.train_from_iterator([sl.read_text()], 400, show_progress=False)
        whole = tokenizers.Tokenizer.from_str(trained.to_str())
        model = model_with(transformers.PreTrainedTokenizerFast(tokenizer_object=whole))
    assert windows_of(model, text, 500) == cut(ids_of(model, text), 500)


def test_only_what_the_windows_need_is_read(model, tmp_path, monkeypatch):
    text = 200_000 * "a weir "
    (tmp_path / "a.txt").write_bytes(text.encode() + b"\xff")
    sizes, encode = [], model.tokenizer.encode
    expected = cut(ids_of(model, text[:999]))[:2]
    monkeypatch.setattr(
        model.tokenizer,
        "encode",
        lambda text, **how: sizes.append(len(text)) or encode(text, **how),
    )
    endless = (text for _ in count())
    for source in (tmp_path / "a.txt", saved([text], tmp_path / "a.jsonl"), endless):
        assert windows_of(model, source, limit=2) == expected
    assert sum(sizes) < 100_000


def test_long_documents_take_turns_and_a_larger_limit_keeps_the_first_windows(model):
    documents = [f"{name}: {sl.read_text()[:4000]}" for name in "ABC"]
    own = [cut(ids_of(model, document), 256) for document in documents]
    windows = windows_of(model, documents, 256)
    assert windows[:9] == [*own[0][:2], *own[1][:2], *own[2][:2], *(cuts[2] for cuts in own)]
    assert sorted(windows) == sorted(own[0] + own[1] + own[2])
    assert windows_of(model, documents, 256, limit=3) == windows[:3]


def test_a_hub_data_set_is_streamed(model, monkeypatch):
    def load(name, subset, split, streaming):
        rows = datasets.Dataset.from_dict({"text": STORIES}).to_iterable_dataset()
        return datasets.IterableDatasetDict({"train": rows})

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert windows_of(model, sl.read_text("someone/stories")) == windows_of(model, STORIES)


@pytest.mark.parametrize(
    ("name", "stored", "cause"),
    [
        ("a.txt", "Café au lait".encode("cp1252"), "--encoding"),
        ("a.csv", b"text\nOne, two.\n", "2 values in row 2"),
        ("a.jsonl", b'{"text": "One."}\n{"text": \n', "Invalid JSON in row 2"),
        ("a.txt.gz", gzip.compress(b"One, two.")[:-9], "Could not read a.txt.gz"),
        ("a.jsonl", b'{"text": ["One.", "Two."]}\n', "not text or messages"),
    ],
    ids=["encoding", "comma", "json", "gzip", "list"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, stored, cause):
    (tmp_path / name).write_bytes(stored)
    with pytest.raises(sl.SinklensError, match=cause):
        sl.read_text(tmp_path / name)


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("asked", [True, False, None])
def test_the_bos_is_as_asked_or_else_as_the_tokenizer_does(model, asked, adds_bos):
    model.tokenizer.bos_token = model.tokenizer.eos_token
    model.tokenizer.add_bos_token = adds_bos
    expected = adds_bos if asked is None else asked
    keys = {} if asked is None else {"bos": asked}
    study = Study(model="any", analyses=["audit"], limit=1, **keys)
    for (window,) in (sl.make_windows(model, limit=1, **keys), study.make_pairs(model, [])):
        assert (window.plain_ids[0] == model.tokenizer.bos_token_id) == expected
        assert window.settings["bos"] == ("yes" if expected else "no")


def test_a_column_is_not_chosen_by_its_name_where_another_holds_the_text(tmp_path):
    row = {"prompt": "Summarise.", "completion": "A weir is a low wall across a river. " * 3}
    (path := tmp_path / "pairs.jsonl").write_text(json.dumps(row) + "\n")
    with pytest.raises(sl.SinklensError, match="completion holds much more text than prompt"):
        sl.read_text(path)
    assert sl.read_text(path, column="prompt") == "Summarise."
