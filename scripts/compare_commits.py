"""Compile published models cold, with a commit and with the working tree, and time both results in turns."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import apollo_tvm
from apollo_tvm.bench.deployed import DEPLOYED
from apollo_tvm.bench.generate.files import DECODERS, STATE
from apollo_tvm.bench.hub import HUB_MODELS, TOKENS, Arrays
from apollo_tvm.bench.sequences import SEQUENCES
from apollo_tvm.cost.timer import in_turns, repeating
from devtools.commits import environment_of

USUAL = ("minilm-open", "minilm-static", "bert-base", "resnet-50", "piper", "smollm2")
LOADS = 4  # where a model's memory happens to lie changes its speed by a few percent
ROUNDS, TURN_SECONDS = 10, 0.05
COMPILE = """
import json, sys, time
from apollo_tvm import compile
file, state, cache, saved = sys.argv[1:]
start = time.perf_counter()
model = compile(file, cache=cache, state=json.loads(state))
print(time.perf_counter() - start)
model.save(saved)
"""


def source_of(name: str) -> tuple[Path, Arrays]:
    if name == "minilm-open":
        return DEPLOYED["minilm-static"].original(), HUB_MODELS["minilm"].inputs()
    if name == "piper":
        job, _ = SEQUENCES[name](Path())
        return Path(job.path), dict(job.inputs)
    if name in DECODERS:
        return DECODERS[name].file(), HUB_MODELS["distilgpt2"].inputs()
    if name in DEPLOYED:
        return DEPLOYED[name].file(), DEPLOYED[name].model.inputs()
    return HUB_MODELS[name].onnx_file(), HUB_MODELS[name].inputs()


def compile_seconds(commit: str | None, file: Path, state: Any, saved: Path) -> float:
    with environment_of(commit) as environment, tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", COMPILE, str(file), json.dumps(state), cache, str(saved)]
        return float(subprocess.check_output(command, env=environment, cwd=cache))


def calls_of(saved: Path, inputs: Arrays, has_state: bool) -> Iterator[Callable[[], object]]:
    """One call of the model, or a decoder's prompt and then its step."""
    model = apollo_tvm.load(saved, mapped=False)
    if not has_state:
        yield partial(model, **inputs)
        return
    yield lambda: model.new_state(TOKENS)(**inputs)
    (chat := model.new_state())(**inputs)
    yield lambda: chat(input_ids=[[5]], attention_mask=np.ones((1, chat.length + 1), np.int64))


def time_ratios(files: list[Path], inputs: Arrays, has_state: bool) -> np.ndarray:
    """The second file's time over the first's, for each kind of call."""
    ratios = []
    for order in [1, -1] * (LOADS // 2):
        pairs = zip(*(calls_of(each, inputs, has_state) for each in files[::order]), strict=True)
        rounds = (
            in_turns([repeating(call, TURN_SECONDS) for call in pair], ROUNDS + 1)[1:] for pair in pairs
        )
        ratios.append([np.median(times[:, 1] / times[:, 0]) ** order for times in rounds])
    return np.exp(np.log(ratios).mean(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    names = dict.fromkeys(
        [*USUAL, *HUB_MODELS, *DEPLOYED, *(n for n, each in DECODERS.items() if not each.hears)]
    )
    parser.add_argument("--models", nargs="+", default=USUAL, choices=names)
    options, gains = parser.parse_args(), []
    print(
        f"| model | {options.commit}, s | now, s | then / now | run time, now / then |\n|---|--:|--:|--:|--:|"
    )
    for name in options.models:
        (file, inputs), state = source_of(name), STATE if name in DECODERS else None
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, "then"), Path(folder, "now")]
            then, now = map(compile_seconds, (options.commit, None), [file] * 2, [state] * 2, files)
            ratios = ", ".join(f"{each:.2f}" for each in time_ratios(files, inputs, bool(state)))
        gains.append(then / now)
        print(f"| `{name}` | {then:.1f} | {now:.1f} | {then / now:.1f} | {ratios} |", flush=True)
    print(f"| geometric mean | | | **{statistics.geometric_mean(gains):.1f}** | |")


if __name__ == "__main__":
    main()
