"""All that a running server holds. Routes reach it through `state_of`."""

from __future__ import annotations

from collections.abc import Sequence

from starlette.requests import HTTPConnection

from orchestrator.server.capacity import Capacity, Reservation
from orchestrator.server.jobs import JobStore
from orchestrator.server.models import Model, ModelRegistry
from orchestrator.server.payloads.prompts import PromptReader
from orchestrator.server.payloads.sources import SourceLoader
from orchestrator.server.prometheus import PrometheusMetrics
from orchestrator.server.settings import Settings

SERVICE, RESERVATION, BODY, IS_ADMIN = "omni.service", "omni.ticket", "omni.body", "omni.is_admin"
"""The keys that the gate adds to a scope. Only a POST has a body, and only work a reservation."""
ON_LEAVE = "omni.on_leave"  # What the connection calls if it is lost before the answer's end.
ARRIVED = "omni.arrived"  # Set by the connection, once the whole body is here.
SHED = "omni.shed"  # True if the upload was dropped as it came, since the server was full.


class ServerState:
    def __init__(self, settings: Settings, models: Sequence[Model]) -> None:
        self.settings = settings
        self.models = ModelRegistry(models)
        self.capacity = Capacity(settings)
        self.sources = SourceLoader(settings)
        self.jobs = JobStore(settings, self.capacity)
        self.prometheus = PrometheusMetrics(self.models, self.capacity, self.jobs)

    def reader(self, reservation: Reservation) -> PromptReader:
        """What turns one request's JSON into values, and charges their size to its reservation."""
        return PromptReader(self.sources, reservation.charge)


def state_of(connection: HTTPConnection) -> ServerState:
    server: ServerState = connection.scope[SERVICE]
    return server


def reader_of(connection: HTTPConnection) -> PromptReader:
    return state_of(connection).reader(connection.scope[RESERVATION])
