"""The prompts for the benchmarks of real models."""

from __future__ import annotations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = "Say yes."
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
