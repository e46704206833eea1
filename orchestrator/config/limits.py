"""The limits on a pipeline, each far above real use. docs/reference/limits.md lists them."""

from __future__ import annotations

FILE_BYTES = 2**20
DEPTH = 64
# These two count what aliases and interpolations expand to.
VALUES = 20_000
CHARACTERS = 8 * 2**20
KEY_PATH = 500  # Characters in a key and those above it.
NUMBER = 100  # Characters in one.
NAME = 4096  # Characters in a name, or in a reference to code.
INTERPOLATIONS = 2000
INTERPOLATED = 100_000  # Characters in the values that hold one. OmegaConf parses them slowly.
CHAIN = 16  # Interpolations, each referring to the next. Each costs some 40 Python frames.
PICKLED_BYTES = 2**30  # One stage's Python objects, with all that they capture.

STAGES = 256
RANKS = 1024
WORKERS = 4096
