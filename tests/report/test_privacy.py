"""No page names a folder, a server's address or a credential."""

import base64
import html
import json
import re
import shutil
import zlib
from contextlib import suppress

import pytest

import sinklens as sl
from sinklens.report.index import Entry, write_index
from sinklens.report.privacy import shareable_text
from tests.report.results import attention_result
from tests.test_compatibility import DATA

HOME, URL = "/home/Jane Doe/acme", "http://gpu-box.internal:81230/v1"
PRIVATE = ["Jane", "acme", "gpu-box", "81230", "sk-123"]


def decoded(path):
    """The page's own text, with all that it holds packed or escaped. Libraries are left out."""
    page = re.sub(r"<script>.*?</script>", "", path.read_text(), flags=re.DOTALL)
    for packed in re.findall(r"eJ[\w+/]{6,}=*", page):
        with suppress(ValueError, zlib.error):
            page += zlib.decompress(base64.b64decode(packed)).decode()
    # Long runs of base64 spell any short word by chance.
    page = re.sub(r"[\w+/]{200,}", "", page.replace("\\u002f", "/"))
    return html.unescape(page)


def leaks(path):
    return re.findall(rf".{{0,40}}\b(?:{'|'.join(PRIVATE)})\b", decoded(path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Row 7 of {HOME}/q.csv, and of ~/b/c.csv.", "Row 7 of q.csv, and of c.csv."),
        ("/a/b.csv is read for Qwen/Qwen3", "b.csv is read for Qwen/Qwen3"),
        ("/a/tiny and /b/c/other differ", "tiny and other differ"),
        (r"No file 'C:\\Users\\Jane Doe\\m.py'", "No file 'm.py'"),
        (r"\\nas\jane\model, ../up/model/ and /a/b:/c/d", "model, model/ and b:d"),
        ("https://me:sk-1@box/v1?key=2 has no /tokenize.", "[address hidden] has no /tokenize."),
        (
            "http://box:81 failed (host='box', port=81)",
            "[address hidden] failed (host='[address hidden]', port=[address hidden])",
        ),
        ("Bearer sk-1, api_key='sk-1'", "Bearer [hidden], api_key='[hidden]'"),
        ('" / / /", 1/2/3, </think>, Qwen/Qwen3-8B', '" / / /", 1/2/3, </think>, Qwen/Qwen3-8B'),
    ],
)
def test_a_message_keeps_all_but_what_is_private(text, expected):
    assert shareable_text(text) == expected


def test_a_report_and_an_index_keep_only_last_names(tmp_path):
    attrs = {
        "model": f"{HOME}/tuned",
        "adapter": f"LoRA of rank 2, merged into {HOME}/base",
        "server": URL,
        "server_model": f"{HOME}/tuned.gguf",
        "instruction": "List /usr/local/bin.",
    }
    result = attention_result().assign_attrs(attrs)
    reasons = {"behaviour": f"{URL} failed (Cannot resolve 'gpu-box.internal') on {HOME}/q.csv."}
    report = sl.write_report(
        tmp_path / "report.html",
        result,
        settings={"Prompt set": f"{HOME}/corpus", "api_key": "sk-123"},
        notes=[f"Skipped a row of {HOME}/q.csv."],
        failures=reasons,
        undefined=reasons,
    )
    entries = [
        Entry("a", attrs["model"], "a.html", results=[result], failures=reasons),
        Entry("b", attrs["model"], failure=reasons["behaviour"]),
    ]
    assert not leaks(report) and not leaks(write_index(tmp_path / "index.html", entries, "All"))
    for kept in ("merged into base", "Skipped a row of q.csv.", "List /usr/local/bin."):
        assert kept in decoded(report)
    assert result.attrs["model"] == attrs["model"]


def test_a_comparison_of_older_runs_names_no_folder(tmp_path):
    folders = [tmp_path / name / "acme" / "run" for name in ("one", "two")]
    for folder in folders:
        shutil.copytree(DATA / "version-0.1" / "run", folder)
    manifest = json.loads((folders[1] / "manifest.json").read_text())
    manifest["settings"] |= {
        "model": f"{HOME}/tuned",
        "prompts": f"{HOME}/q.csv",
        "analyses": [f"{HOME}/mine.py:gap"],
        "behaviour": {"server": URL},
        "options": {"gap": {"api_key": "sk-123"}},
    }
    (folders[1] / "manifest.json").write_text(json.dumps(manifest))
    page = sl.write_comparison(tmp_path / "pages" / "comparison.html", *folders)
    assert not leaks(page) and '["mine.py:gap"]' in decoded(page)
