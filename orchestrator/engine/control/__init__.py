"""Operations on a running pipeline: RPCs, sleep, LoRA adapters and reloads."""
