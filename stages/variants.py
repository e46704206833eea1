"""Finds the variant of a model's weights to load, for a folder that lacks the plain files.

Publishers often save only half-precision files, such as `model.fp16.safetensors`. transformers and
diffusers read those only when they are given `variant="fp16"`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from orchestrator import ConfigError

_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<variant>\w+))?(?:-\d+-of-\d+)?"
    r"\.(?:safetensors|bin)"
)
_MOST_PRECISE_FIRST = ("fp32", "fp16", "bf16")


def weights_variant(folders: Iterable[str | Path]) -> str | None:
    """The one variant to ask for when loading these folders, or None for the plain files."""
    found = {Path(folder): _variants_in(Path(folder)) for folder in folders}
    needy = {folder: names for folder, names in found.items() if names and "" not in names}
    if not needy:
        return None
    shared = set.intersection(*needy.values())
    if best := next((name for name in _MOST_PRECISE_FIRST if name in shared), None):
        return best
    if len(shared) == 1:
        return shared.pop()
    held = "; ".join(f"{folder} has {', '.join(sorted(names))}" for folder, names in needy.items())
    raise ConfigError(
        f"The model has only variants of its weights, and no one variant to load: {held}. Rename "
        "the files that you want, so that their names hold no variant."
    )


def _variants_in(folder: Path) -> set[str]:
    """The plain files count as the variant with the empty name."""
    matches = (_WEIGHTS.fullmatch(path.name) for path in folder.glob("*"))
    return {match["variant"] or "" for match in matches if match}
