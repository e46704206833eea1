"""Users' own connectors: a store that one stage puts large payloads into, and others get from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.config.graph import CodeRef, ConnectorSpec
from orchestrator.errors import ConfigError
from orchestrator.wire.codec import CodecError
from orchestrator.wire.messages import Span


class Connector:
    """Carries a stage's large outputs. The constructor takes the `extra` of the pipeline file.

    Each process makes one of its own, the orchestrator too. Several threads may call it at once.
    """

    def put(self, key: str, data: memoryview) -> None:
        """Store a copy of these bytes, so that any host can get them once this returns."""
        raise NotImplementedError

    def get(self, key: str) -> bytes | bytearray | memoryview:
        """The bytes under a key. It may be asked for several times."""
        raise NotImplementedError

    def delete(self, key: str) -> None:
        """Nobody will ask for this key again. The orchestrator calls it."""
        raise NotImplementedError


OPEN: dict[str, Connector] = {}  # By a name that is unique among this process's engines.


def open_connectors(specs: Mapping[str, ConnectorSpec], resolve: Callable[[CodeRef], Any]) -> None:
    """Construct the connectors that this process does not have yet."""
    for name, spec in specs.items():
        if name in OPEN or spec.code is None:
            continue
        cls = resolve(spec.code)
        for method in ("put", "get", "delete"):
            if getattr(cls, method, None) in (None, vars(Connector)[method]):
                raise ConfigError(f"the connector {spec.code.text!r} must define {method}")
        try:
            OPEN[name] = cls(**spec.args)
        except Exception as error:
            raise ConfigError(
                f"the connector {spec.code.text!r} could not be made from its `extra`: "
                f"{type(error).__name__}: {error}"
            ) from None


def put(store: str, data: memoryview) -> Span:
    key = f"omni-run-{os.urandom(16).hex()}"
    try:
        OPEN[store].put(key, data)
    except Exception as error:
        raise CodecError(f"the connector's put raised {type(error).__name__}: {error}") from None
    return Span(-1, 0, len(data), store, key)


def get(span: Span) -> bytearray:
    try:
        data = bytearray(OPEN[span.store or ""].get(span.key))
    except Exception as error:
        raise CodecError(f"the connector's get raised {type(error).__name__}: {error}") from None
    if len(data) != span.length:
        raise CodecError(f"the connector's get gave {len(data)} bytes, and {span.length} were put")
    return data
