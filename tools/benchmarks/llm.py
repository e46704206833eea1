"""The `llm` stage beside transformers' own ways, and `voice` beside a script that does the same.

Each side runs alone with every core, after a warm-up. Loading is not timed.
"""

from __future__ import annotations

import io
import os
import time
import wave
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import yaml

from orchestrator import Omni, SamplingParams

from .report import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Why is the sky blue?",
    "How do bees make honey?",
    "Why do we need sleep?",
    "What causes the tides?",
    "How does a rainbow form?",
    "What is the capital of France?",
    "Why do leaves change colour in autumn?",
    "How do vaccines work?",
    "What is a black hole?",
    "Why is the sea salty?",
    "How does a bicycle stay upright?",
    "What makes bread rise?",
    "Who wrote Hamlet?",
    "How do aeroplanes fly?",
    "Why do cats purr?",
    "What is inflation?",
)
BACKGROUND = (
    "I teach a class of ten-year-olds in a small town by the coast.",
    "Last week one of them asked me something that I could not answer well.",
    "We have few books at the school, and the library closed two years ago.",
    "Most of the children like stories better than lists of facts.",
    "Their parents are coming to hear them speak on Friday afternoon.",
    "I would like to be accurate without losing anybody along the way.",
    "Please leave out formulas, and explain any word that they may not know.",
)


def run(quick: bool = False) -> list[Row]:
    return [*_throughput(quick), _voice(quick)]


def _timed(work: Callable[[Sequence[str]], float], prompts: Sequence[str]) -> tuple[float, float]:
    """How much `work` makes of the prompts, and the seconds that it takes."""
    work(["Say yes."])
    start = time.perf_counter()
    amount = work(prompts)
    return amount, time.perf_counter() - start


def _mixed_prompts(count: int) -> list[str]:
    """Questions after none to seven sentences, in orders that differ so that little is shared."""
    prompts = []
    for index in range(count):
        sentences = [BACKGROUND[(index + n * (1 + index // 8)) % 7] for n in range(index % 8)]
        prompts.append(" ".join([*sentences, QUESTIONS[index % len(QUESTIONS)]]))
    return prompts


def _throughput(quick: bool) -> list[Row]:
    count, max_tokens = (16, 8) if quick else (32, 48)
    prompts = _mixed_prompts(count)
    params = SamplingParams(temperature=0, max_tokens=max_tokens)

    with Omni(MODEL) as omni:

        def ours(batch: Sequence[str]) -> int:
            outputs = omni.generate(batch, params, use_tqdm=False)
            return sum(len(out.outputs[0].token_ids) for out in outputs)

        our_tokens, our_seconds = _timed(ours, prompts)

    peer = _Transformers(MODEL, max_tokens)
    rows = []
    for name, work, bound in (
        ("a generate loop", peer.loop, 4.0),
        ("a padded batch", peer.padded, 1.0),
        ("generate_batch", peer.continuous, 1.0),
    ):
        tokens, seconds = _timed(work, prompts)
        rows.append(
            Row(
                f"llm, {count} prompts of mixed length",
                "tokens/s",
                our_tokens / our_seconds,
                tokens / seconds,
                name,
                at_least=None if quick else bound,  # The quick form is mostly prefill.
            )
        )
    return rows


def _voice(quick: bool) -> Row:
    prompts = QUESTIONS[: 2 if quick else 16]
    with Omni("voice") as omni:

        def ours(batch: Sequence[str]) -> float:
            values = [out.value for out in omni.generate(batch, use_tqdm=False)]
            return sum(len(value.samples) for value in values if not isinstance(value, str))

        _, our_seconds = _timed(ours, prompts)

    pipeline = yaml.safe_load((files("omni_run_stage_configs") / "voice.yaml").read_text())
    writer, speaker = pipeline["stage_args"]
    peer = _Transformers(
        writer["engine_args"]["model"],
        writer["default_sampling_params"]["max_tokens"],
        writer["engine_args"]["system_prompt"],
    )
    script = partial(_write_and_speak, peer, _load_piper(speaker["engine_args"]["voice"]))
    _, seconds = _timed(script, prompts)
    return Row(
        f"voice, {len(prompts)} prompts",
        "prompts/min",
        60 * len(prompts) / our_seconds,
        60 * len(prompts) / seconds,
        "generate, then Piper",
        at_least=None if quick else 2.0,
    )


def _load_piper(name: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    locale, speaker, quality = name.split("-")
    file = f"{locale[:2]}/{locale}/{speaker}/{quality}/{name}.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", file + end) for end in ("", ".json"))
    return PiperVoice.load(model, config)


def _write_and_speak(writer: _Transformers, voice: Any, prompts: Sequence[str]) -> float:
    samples = 0
    for prompt in prompts:
        text = writer.tokenizer.decode(writer.answer(prompt), skip_special_tokens=True)
        with wave.open(io.BytesIO(), "wb") as file:
            voice.synthesize_wav(text, file)
            samples += file.getnframes()
    return samples


class _Transformers:
    """Greedy answers by transformers alone. Each way returns how many tokens its answers have."""

    def __init__(self, name: str, max_tokens: int, system_prompt: str | None = None) -> None:
        # Imported late, so that the other benchmarks' processes stay free of torch.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        self._model.generation_config.update(do_sample=False, max_new_tokens=max_tokens)
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def _encode(self, prompts: Sequence[str], **options: Any) -> Any:
        chats = [[*self._system, {"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)

    def _answers(self, prompts: Sequence[str]) -> list[list[int]]:
        inputs = self._encode(prompts, padding=True, return_tensors="pt")
        rows = self._model.generate(**inputs)[:, inputs["input_ids"].shape[1] :].tolist()
        eos = self.tokenizer.eos_token_id
        return [row[: row.index(eos) + 1] if eos in row else row for row in rows]

    def answer(self, prompt: str) -> list[int]:
        return self._answers([prompt])[0]

    def loop(self, prompts: Sequence[str]) -> int:
        return sum(len(self.answer(prompt)) for prompt in prompts)

    def padded(self, prompts: Sequence[str]) -> int:
        return sum(map(len, self._answers(prompts)))

    def continuous(self, prompts: Sequence[str]) -> int:
        from transformers import ContinuousBatchingConfig

        # Its defaults suit a GPU: on a CPU they are slower than these, and take most of the memory.
        config = ContinuousBatchingConfig(page_size=8, num_blocks=2048, max_batch_tokens=128)
        results = self._model.generate_batch(
            self._encode(prompts)["input_ids"], continuous_batching_config=config
        )
        if len(results) != len(prompts) or any(result.error for result in results.values()):
            raise RuntimeError("generate_batch did not answer every prompt")
        return sum(len(result.generated_tokens) for result in results.values())
