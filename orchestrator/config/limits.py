"""The most that a pipeline may hold. Each is far above real use; docs/limits.md lists them."""

from __future__ import annotations

RANKS = 1024
