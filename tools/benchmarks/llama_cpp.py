"""Runs llama.cpp's server on loopback, with SmolLM2 rewritten in its file format."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# mypy knows this package by its folder's name, `stages`.
from omni_run_stages.hub import fetch_model  # type: ignore[import-not-found]

from .questions import MODEL

_ON_LOOPBACK = ("--host", "127.0.0.1", "--port", "0")


def find_program() -> str | None:
    beside = Path(__file__).parents[2] / ".venv/llama.cpp/bin"
    return shutil.which("llama-server", path=f"{os.environ['PATH']}{os.pathsep}{beside}")


def widest_vectors(program: str) -> str:
    """The widest x86 vector instructions in this llama.cpp build, which decide its speed."""
    command = [program, "--model", os.devnull, *_ON_LOOPBACK]  # Prints them, and then fails.
    log = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
    return next((name for name in ("AVX512", "AVX2", "AVX") if f"{name} = 1" in log), "no AVX")


def write_gguf(path: Path, dtype: str) -> None:
    """Write SmolLM2 as a GGUF file, with its matrices in `dtype`."""
    import gguf
    from safetensors.torch import load_file

    folder = Path(fetch_model(MODEL))
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if each in special else 1 for each in vocabulary]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types([int(kind) for kind in kinds])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates the two halves of a head, and llama.cpp its neighbouring pairs.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        array = tensor.float().numpy().astype(dtype if tensor.ndim == 2 else "float32", copy=False)
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def running(program: str, model_file: Path, *options: str) -> Iterator[str]:
    """The server's address, once its model is loaded."""
    command = [program, "--model", str(model_file), *_ON_LOOPBACK, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        assert process.stderr is not None
        drain = threading.Thread(target=process.stderr.read)
        try:
            address = _wait_until_listening(process.stderr)
            drain.start()
            yield address
        finally:
            process.kill()
            if drain.is_alive():
                drain.join()


def _wait_until_listening(log: Iterable[str]) -> str:
    lines = []
    for line in log:
        lines.append(line)
        if found := re.search(r"listening on (http://127\.0\.0\.1:\d+)", line):
            return found[1]
    raise RuntimeError("llama-server did not start:\n" + "".join(lines[-20:]))
