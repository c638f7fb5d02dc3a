"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from typer.testing import CliRunner

from apollo_tvm.cli import application
from tests.helpers import machine, onnx_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^apollo-tvm ((?:run|compile|explain|tune) [^#\[\n]*)", re.MULTILINE)
ENCODER = """
    rows = Range(zero, words, one)
    numbers = Cast<to = 1>(rows)
    table = Sin(numbers)
    x = Gather(table, input_ids)
    mask = Cast<to = 1>(attention_mask)
    hidden = Mul(x, mask)
"""
DECODER = """
    logits = Cast<to = 1>(input_ids)
    "present.0" = Concat<axis = 1>("past_key_values.0", logits)
"""


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    signature = "(int64[n, length] input_ids, int64[n, length] attention_mask) => (float[n, length] hidden)"
    constants = "<int64 zero = {0}, int64 one = {1}, int64 words = {30522}>"
    onnx.save(onnx_text(f"{signature} {constants}", ENCODER), tmp_path / "model.onnx")
    signature = '(int64[b, n] input_ids, int64[b, t] attention_mask, float[b, p] "past_key_values.0")'
    onnx.save(
        onnx_text(f'{signature} => (float[] logits, float[] "present.0")', DECODER), tmp_path / "decoder.onnx"
    )
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", input_ids=np.ones((1, 128), int), attention_mask=np.ones((1, 128), int))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.stem
)
def test_the_examples_of_a_page_run_in_order(page, users_folder):
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            lines = (line for line in code.splitlines() if tvm.cuda().exist or ".cuda()" not in line)
            exec("\n".join(lines), names)
        for command in COMMAND.findall(code):
            if "--rpc" not in command:  # it names other machines
                brief = ["--budget", "0"] * command.startswith("tune")
                result = CliRunner().invoke(
                    application(), shlex.split(command) + brief, catch_exceptions=False
                )
                assert result.exit_code == 0, result.output


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / name if name else page
            assert linked.exists(), f"{page.name} links to {name}"
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert heading in anchors, f"{page.name} links to {name}#{heading}"


def test_the_modules_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(paths) > 30
    assert not [
        p for p in paths if not any((ROOT / top / p).exists() for top in ("", "apollo_tvm", "relay_passes"))
    ]


def test_the_worked_example_shows_real_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx_text("(float[256, 1000] x) => (float[256, 1000] y)", "y = Softmax(x)"), "softmax.onnx")
    page = (ROOT / "docs" / "how-it-works.md").read_text(encoding="utf-8")
    shown = re.findall(r"^\$ apollo-tvm ([^\n]*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(shown) == 2
    for command, excerpt in shown:
        with machine(lanes=8, registers=16, avx512=False, l2_bytes=512 << 10):
            printed = CliRunner().invoke(application(), command.split()).output
        assert set(excerpt.splitlines()) <= set(printed.splitlines())
