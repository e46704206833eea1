"""The HTTP peer: three pass-through stages in mosec, unbatched and with its default settings."""

from __future__ import annotations

from typing import Any

import mosec


class Same(mosec.Worker):
    def forward(self, data: object) -> object:
        return data


if __name__ == "__main__":
    server: Any = mosec.Server()  # type: ignore[no-untyped-call]
    for _ in range(3):
        server.append_worker(Same)
    server.run()
