"""When the loop polls its sockets for a moment before it sleeps.

Most of a small request's time goes to waking threads on idle cores, six times for each stage, and
polling nearly halves that. But it takes a core, which a model may need. So the loop polls only
while a single request is in flight, every stage is quick, and no worker has all the cores.
"""

from __future__ import annotations

from orchestrator.config.resources.placement import Placement, usable_cores
from orchestrator.scheduler.scheduler import Scheduler

_QUICK_S = 0.005  # A stage's time for one request.


class SpinPolicy:
    def __init__(self, scheduler: Scheduler, placement: Placement) -> None:
        self._scheduler = scheduler
        busiest = max((place.threads for place in placement.workers), default=1)
        self._has_spare_core = busiest < usable_cores()
        self._judged_at = 0  # The stages' speed is looked at once for each request.
        self._all_quick = False

    def should_spin(self) -> bool:
        scheduler = self._scheduler
        if scheduler.in_flight != 1 or not self._has_spare_core:
            return False
        if self._judged_at != scheduler.submitted:
            self._judged_at = scheduler.submitted
            self._all_quick = scheduler.slowest_task_s() < _QUICK_S
        return self._all_quick
