"""omni-run's public names. Every module below this one is private, except `testing`.

Names load on first use, so that a worker does not pay for the orchestrator's imports.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.api.async_omni import AsyncOmni
    from orchestrator.api.omni import Omni
    from orchestrator.api.outputs import OmniRequestOutput
    from orchestrator.api.params import LoRARequest, OmniDiffusionSamplingParams, SamplingParams
    from orchestrator.config.resources.cgroups import host_memory
    from orchestrator.config.values import parse_size
    from orchestrator.connectors.stores import Connector
    from orchestrator.engine.status import WorkerFailure
    from orchestrator.errors import (
        ConfigError,
        EngineDeadError,
        InvalidRequest,
        OmniError,
        RequestFailed,
        RpcError,
        StartupError,
    )
    from orchestrator.media.decoding import decode_media, media_items
    from orchestrator.media.encoding import encode_media
    from orchestrator.wire.chat import normalize_chat
    from orchestrator.wire.values import Audio, Output, Video
    from orchestrator.worker.request import Companion, Request, StepEvent
    from orchestrator.worker.stage import Stage, StepStage, replayed

__all__ = [
    "AsyncOmni",
    "Audio",
    "Companion",
    "ConfigError",
    "Connector",
    "EngineDeadError",
    "InvalidRequest",
    "LoRARequest",
    "Omni",
    "OmniDiffusionSamplingParams",
    "OmniError",
    "OmniRequestOutput",
    "Output",
    "Request",
    "RequestFailed",
    "RpcError",
    "SamplingParams",
    "Stage",
    "StartupError",
    "StepEvent",
    "StepStage",
    "Video",
    "WorkerFailure",
    "decode_media",
    "encode_media",
    "host_memory",
    "media_items",
    "normalize_chat",
    "parse_size",
    "replayed",
]

_HOMES = {
    "api.async_omni": ("AsyncOmni",),
    "api.omni": ("Omni",),
    "api.outputs": ("OmniRequestOutput",),
    "api.params": ("LoRARequest", "OmniDiffusionSamplingParams", "SamplingParams"),
    "config.resources.cgroups": ("host_memory",),
    "config.values": ("parse_size",),
    "connectors.stores": ("Connector",),
    "media.decoding": ("decode_media", "media_items"),
    "media.encoding": ("encode_media",),
    "engine.status": ("WorkerFailure",),
    "wire.chat": ("normalize_chat",),
    "wire.values": ("Audio", "Output", "Video"),
    "worker.request": ("Companion", "Request", "StepEvent"),
    "worker.stage": ("Stage", "StepStage", "replayed"),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names), "errors")
        value = globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
        return value

    def __dir__():
        return __all__
