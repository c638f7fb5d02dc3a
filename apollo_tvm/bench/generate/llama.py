"""llama.cpp, timed by its own `llama-bench`, on the same weights."""

from __future__ import annotations

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

from apollo_tvm.bench.generate.files import Decoder
from apollo_tvm.runtime.threads import core_count


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and importlib.util.find_spec("gguf"))


def seconds(decoder: Decoder, context: int, steps: int) -> tuple[float, float]:
    """Of the prompt, and of one step after it."""

    def run(*words: object) -> float:
        command = ["llama-bench", "-m", _file(decoder), "-t", core_count(), "-r", 1, "-o", "json", *words]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return float(json.loads(done.stdout)[0]["avg_ns"]) / 1e9

    return run("-p", context, "-n", 0), run("-p", 0, "-n", steps, "-d", context) / steps


def _file(decoder: Decoder) -> Path:
    """Only for timing: it has no vocabulary, and its rotary pairs are in the hub's order."""
    path = decoder.folder() / "model.gguf"
    if path.is_file():
        return path
    import gguf
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(decoder.repository, dtype=torch.float32)
    config, partial = network.config, path.with_suffix(".partial")
    writer, kind = gguf.GGUFWriter(partial, "llama"), gguf.GGMLQuantizationType[str(decoder.gguf_type)]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        content = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", content, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(path)
