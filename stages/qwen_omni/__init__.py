"""Qwen2.5-Omni as thinker, talker and code2wav."""
