"""What the tests of metrics share."""

import json
from math import prod
from pathlib import Path

import support
from support import STAGE_FOLDER

STAGES = STAGE_FOLDER / "metrics_stages.py"
PAUSE_MS = 20


def stage(kind, **keys):
    return support.stage(kind, STAGES, **keys)


def write(folder, *stages, **top_level):
    path = Path(folder, "pipeline.yaml")
    path.write_text(json.dumps({"stage_args": stages, **top_level}))
    return str(path)


def safetensors(path, tensors, dtype="BF16"):
    """Write only a file's header, so that any model takes no room. `tensors` gives the shapes."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in tensors.items():
        start, end = end, end + prod(shape) * {"F32": 4, "BF16": 2, "F16": 2, "I8": 1}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return str(path.parent)
