"""CTranslate2, the engine of faster-whisper, in float32 and without beams."""

from __future__ import annotations

import importlib.util
import time
from functools import cache
from typing import Any

from apollo_tvm.bench.generate.conversations import audio
from apollo_tvm.bench.generate.files import Decoder
from apollo_tvm.runtime.threads import core_count

PROMPT = [50258, 50259, 50359, 50363]  # a start, English, transcribing, and no timestamps
END = 50257


def is_installed() -> bool:
    return importlib.util.find_spec("ctranslate2") is not None


def seconds(decoder: Decoder, steps: int) -> tuple[float, float]:
    """Of the prompt with the encoder, and of one step after it. It picks its own tokens."""
    import ctranslate2

    model, heard = _model(decoder), ctranslate2.StorageView.from_array(audio())

    def run(tokens: int) -> tuple[float, int]:
        start, length = (
            time.perf_counter(),
            max(2 * tokens, tokens + len(PROMPT) - 1),
        )  # it makes at most half
        (result,) = model.generate(heard, [PROMPT], beam_size=1, max_length=length, suppress_tokens=[END])
        return time.perf_counter() - start, len(result.sequences_ids[0])

    (_, (short, few), (long, many)) = map(run, (1, 1, 1 + steps))
    step = (long - short) / (many - few)
    return short - (few - 1) * step, step


@cache
def _model(decoder: Decoder) -> Any:
    import ctranslate2

    folder = decoder.folder() / "ctranslate2"
    if not folder.is_dir():
        partial = folder.with_suffix(".partial")
        ctranslate2.converters.TransformersConverter(decoder.repository).convert(str(partial), force=True)
        partial.replace(folder)
    return ctranslate2.models.Whisper(str(folder), compute_type="float32", intra_threads=core_count())
