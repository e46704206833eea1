"""One toy stage as a dora-rs node, and the Arrow form of the toys' values."""

from __future__ import annotations

import sys
from typing import Any

import pyarrow
from dora import Node

from . import toys


def to_arrow(value: Any) -> Any:
    """A NumPy array is wrapped, and not copied: dora then copies it once, into shared memory."""
    return pyarrow.array([value] if isinstance(value, str | int | list) else value)


def from_arrow(array: Any) -> Any:
    return array[0].as_py() if len(array) == 1 else array.to_numpy(zero_copy_only=True)


def _work(stage: str) -> None:
    function, node = vars(toys)[stage], Node()
    for event in node:
        if event["type"] == "INPUT":
            node.send_output("out", to_arrow(function(from_arrow(event["value"]))))


if __name__ == "__main__":
    _work(sys.argv[1])
