"""Greedy answers in float32 by transformers alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Transformers:
    """`loop`, `padded` and `continuous` are three ways to generate each prompt's tokens."""

    def __init__(self, name: str, max_tokens: int, system_prompt: str | None = None) -> None:
        # Imported late, so that the other benchmarks' processes stay free of torch.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        self._model.generation_config.update(do_sample=False, max_new_tokens=max_tokens)
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def encode(self, prompts: Sequence[str], **options: Any) -> Any:
        chats = [[*self._system, {"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)

    def loop(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self.padded([prompt])[0] for prompt in prompts]

    def padded(self, prompts: Sequence[str]) -> list[list[int]]:
        inputs = self.encode(prompts, padding=True, return_tensors="pt")
        rows = self._model.generate(**inputs)[:, inputs["input_ids"].shape[1] :].tolist()
        eos = self.tokenizer.eos_token_id
        return [row[: row.index(eos) + 1] if eos in row else row for row in rows]

    def continuous(self, prompts: Sequence[str]) -> list[list[int]]:
        from transformers import ContinuousBatchingConfig

        # Its defaults suit a GPU: on a CPU they are slower than these, and take most of the memory.
        config = ContinuousBatchingConfig(page_size=8, num_blocks=2048, max_batch_tokens=128)
        inputs = self.encode(prompts)["input_ids"]
        results = self._model.generate_batch(inputs, continuous_batching_config=config).values()
        answers = {tuple(result.prompt_ids): result.generated_tokens for result in results}
        return [answers[tuple(prompt)] for prompt in inputs]
