"""All that a running server holds. Routes reach it through `service_of`."""

from __future__ import annotations

from collections.abc import Sequence

from starlette.requests import HTTPConnection

from orchestrator.server.capacity import Capacity, Ticket
from orchestrator.server.jobs import Jobs
from orchestrator.server.models import Model, Registry
from orchestrator.server.payloads.prompts import Reader
from orchestrator.server.payloads.sources import Sources
from orchestrator.server.prometheus import Exposition
from orchestrator.server.settings import Settings

SERVICE, TICKET, BODY, IS_ADMIN = "omni.service", "omni.ticket", "omni.body", "omni.is_admin"
"""The keys that the gate adds to a scope. Only a POST has a body, and only work a ticket."""
ON_LEAVE = "omni.on_leave"  # What the connection calls if it is lost before the answer's end.
ARRIVED = "omni.arrived"  # Set by the connection, once the whole body is here.
SHED = "omni.shed"  # True if the upload was dropped as it came, since the server was full.


class Service:
    def __init__(self, settings: Settings, models: Sequence[Model]) -> None:
        self.settings = settings
        self.models = Registry(models)
        self.capacity = Capacity(settings)
        self.sources = Sources(settings)
        self.jobs = Jobs(settings, self.capacity)
        self.exposition = Exposition(self.models, self.capacity, self.jobs)

    def reader(self, ticket: Ticket) -> Reader:
        """What turns one request's JSON into values, and charges their size to its ticket."""
        return Reader(self.sources, ticket.charge)


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.scope[SERVICE]
    return service


def reader_of(connection: HTTPConnection) -> Reader:
    return service_of(connection).reader(connection.scope[TICKET])
