"""What the two ways of driving a stage share: taking in messages, and sending results.

The computing thread receives and sends for itself. A second thread reads the control channel, and
only sets flags. Shared-memory slots are released by reference counting, so nothing here may keep
a finished task, or tie it into a cycle.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

from orchestrator.connectors.arena import Arena, Lease
from orchestrator.connectors.reader import NO_LEASES, Leases, unpack
from orchestrator.connectors.writers import Packed, worker_writer
from orchestrator.transport.channel import WorkerChannel
from orchestrator.wire import messages as m
from orchestrator.wire.values import Audio, Output
from orchestrator.worker import logs
from orchestrator.worker.blame import Stopped, failure, fault, log, summary
from orchestrator.worker.procedures import Procedures
from orchestrator.worker.rpc import Chores
from orchestrator.worker.runners.intake import Hooks, Intake, WorkerRequest
from orchestrator.worker.runners.meter import Meter, count_output
from orchestrator.worker.runners.outbox import Outbox
from orchestrator.worker.runners.tasks import Fed, Held, Shared, Task, replay, with_notes
from orchestrator.worker.stage import Stage


class Driver:
    request_type = WorkerRequest
    listener: threading.Thread | None = None  # It holds the stage until it reads `Stop`.

    def __init__(
        self,
        stage: Stage,
        load: m.Load,
        hooks: Hooks,
        channel: WorkerChannel,
        worker_id: int,
        whole: bool,
    ) -> None:
        self.stage = stage
        self.load = load
        self.takes_whole = whole
        self.tasks: dict[int, Task] = {}
        self.ready = deque[Task]()
        self.outbox = Outbox(channel, worker_id, load.timed)
        self.intake = Intake(load, hooks, stage.params_type, self.outbox.alive)
        self._channel = channel
        self._speaks_text = (load.output_type or stage.output_type) == "text"
        self._arena = Arena(load.arena)
        self._connector = worker_writer(load, self._borrow, self._arena)
        self.meter = Meter(load)
        self.chores = Chores(stage, Procedures(stage), self.outbox, self._connector)
        self._after_hooks = self.meter.computed if hooks else self.meter.moved
        self._held_back: list[m.ToWorker] = []
        self._shares: dict[int, Shared] = {}
        self._gate = threading.Lock()  # Between starting an attempt and withdrawing it.
        self._withdrawn: set[int] = set()
        self._started = 0
        self._stopping = False

    def serve(self) -> None:
        """Work until told to stop."""
        self.listener = threading.Thread(target=self._listen, name="omni-control", daemon=True)
        self.listener.start()
        try:
            with logs.following(self.load.label, self.inside):
                self.work()
        finally:
            for task in list(self.tasks.values()):
                self.abort(task)  # Not answered: to the scheduler, it dies with its worker.
            self.tasks.clear()
            self.ready.clear()
            self._shares.clear()
            self.chores.close()
            self.outbox.close()

    def inside(self) -> list[str]:
        running = self.outbox.inside
        attempt_ids = (
            [f.attempt_id for f in running.failures]
            if isinstance(running, m.RunningHook)
            else running
        )
        return [task.request.id for task in map(self.tasks.get, attempt_ids) if task]

    def work(self) -> None:
        raise NotImplementedError

    # Messages in.

    def receive(self, timeout: float | None = None, fd: int | None = None) -> bool:
        """Take in what has come, and say whether anything had."""
        if self._held_back:
            messages, self._held_back = self._held_back, []
        elif timeout == 0:
            messages = self._channel.receive(0)
        else:
            self.outbox.rest()
            messages = self._channel.receive(timeout, fd)
            self.outbox.resume()
        if messages:
            self.take_in(messages)
        return bool(messages)

    def take_in(self, messages: list[m.ToWorker]) -> None:
        for message in messages:
            if isinstance(message, (m.Run, m.CompactRun)):
                self.ready.append(self.admit(message, m.Usage()))
            else:
                self._handle(message)

    def admit(self, message: m.Run | m.CompactRun, usage: m.Usage) -> Task:
        run = message.in_full() if isinstance(message, m.CompactRun) else message
        brief = run is not message
        leases = self._hold(run.slots) if run.slots else NO_LEASES
        if run.shared:
            run, leases = self._shares[run.shared].complete(run, leases)
        request = self.request_type(run, leases, self.intake)
        task = self.tasks[run.attempt_id] = Task(run.attempt_id, request, usage, brief)
        if run.mode == m.STREAM:
            task.fed = deque(replay(run.inputs[0], leases) if run.inputs else ())
        return task

    def _handle(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Stop):
            raise Stopped
        if isinstance(message, m.RpcRequest | m.OpenSession):
            slots = message.slots if isinstance(message, m.RpcRequest) else ()
            self.chores.waiting.append((message, self._hold(slots)))
            return
        if isinstance(message, m.Share):
            self._shares[message.run.shared] = Shared(message.run, self._hold(message.run.slots))
            return
        if isinstance(message, m.Unshare):
            del self._shares[message.shared]
            return
        assert isinstance(message, m.InputChunk | m.EndInput | m.Ack | m.Park | m.Cancel), message
        task = self.tasks.get(message.attempt_id)
        if isinstance(message, m.InputChunk | m.EndInput):
            leases = self._hold(message.slots)  # Even for a task that is over: they must go back.
            if task is not None and task.fed is not None:
                if isinstance(message, m.InputChunk):
                    task.fed.append(Fed(message.chunk, leases))
                else:
                    task.fed.append(Fed(message.notes, leases, last=True))
        elif isinstance(message, m.Cancel):
            if task is not None:
                self.drop(task)
            else:  # Its answer may not have left, and the worker would seem to be stuck in it.
                self.outbox.flush()
        elif task is not None and isinstance(message, m.Ack):
            task.acked = message.units
        elif task is not None and isinstance(message, m.Park):
            task.parked = message.parked
        if task is not None and not task.over:
            task.request.paused = task.sent - task.acked >= m.WINDOW
            self.enqueue(task)

    def enqueue(self, task: Task) -> None:
        if not task.queued and (task.fed or task.generator):
            task.queued = True
            self.ready.append(task)

    def _hold(self, slots: tuple[m.Slot, ...]) -> Leases:
        return {slot[0]: Held(self._arena, slot, self.outbox.release) for slot in slots}

    def _borrow(self, size: int) -> Lease | None:
        self.outbox.put(m.SlotRequest(size))
        self.outbox.flush()
        grant = None
        while grant is None:
            for message in self._channel.receive():
                if isinstance(message, m.SlotGrant):
                    grant = message
                elif isinstance(message, m.Stop):
                    raise Stopped
                else:
                    self._held_back.append(message)
        return None if grant.slot is None else self._hold((grant.slot,))[grant.slot[0]]

    def _listen(self) -> None:
        while not self._stopping:
            for message in self._channel.receive_control():
                self._control(message)

    def _control(self, message: m.ToWorker) -> None:
        with self._gate:
            if isinstance(message, m.Recall):
                for attempt_id in message.attempt_ids:
                    if attempt_id > self._started:
                        self._withdrawn.add(attempt_id)
                        self.outbox.put(m.Cancelled(attempt_id))
                self.outbox.flush()
            elif isinstance(message, m.Cancel):
                if (task := self.tasks.get(message.attempt_id)) is not None:
                    task.request.cancelled = True
                elif message.attempt_id >= self._started:  # It has no task yet.
                    self._withdrawn.add(message.attempt_id)
            else:
                self._stopping = True
                for task in list(self.tasks.values()):
                    task.request.cancelled = True

    # A task's life.

    def claim(self, task: Task) -> bool:
        """From here on the task can't be withdrawn. False if it has been, and is now dropped."""
        attempt_id = task.attempt_id
        with self._gate:
            if attempt_id > self._started:
                self._started = attempt_id
            if self._withdrawn:
                task.request.cancelled |= attempt_id in self._withdrawn
                self._withdrawn = {each for each in self._withdrawn if each > attempt_id}
        if self._stopping:
            raise Stopped
        if task.request.cancelled:
            self.drop(task)
            return False
        return True

    def start(self, task: Task) -> bool:
        """Run the hooks. False if that leaves nothing for the stage to do."""
        if not self.claim(task):
            return False
        attempt_id, request = task.attempt_id, task.request
        self.outbox.enter((attempt_id,))
        self.meter.begin()
        try:
            if session := request._run.session:
                request.session = self.chores.session(session)
            wanted = self.intake.prepare(request)
            self._after_hooks(task.usage)
            if not wanted:
                self.outbox.leave()
                self.end(task, m.Skipped(attempt_id))
            elif request._run.mode in (m.SPLIT, m.EXPAND):
                self._split(task)
        except Exception as error:
            self.meter.computed(task.usage)
            self.fail(task, error)
        task.started = not task.over
        return task.started

    def _split(self, task: Task) -> None:
        request, pack = task.request, self._connector.pack
        names, notes = [], {}
        if request._run.mode == m.SPLIT:
            values = self.intake.items(request)
            notes = {"meta": request.meta, "params": request._overrides}
        else:
            companions = self.intake.companions(request)
            values = [each.prompt for each in companions]
            names = [(each.role, each.request_id_suffix) for each in companions]
        self.outbox.leave()
        packed = [pack(value, f"[{at}]") for at, value in enumerate(values)]
        common = {name: pack(each, name) for name, each in notes.items() if each}
        meta, params = (common[name][0] if name in common else None for name in ("meta", "params"))
        self.end(task, m.Parts(task.attempt_id, [each for each, _ in packed], names, meta, params))

    def take(self, task: Task, fed: Fed) -> Any:
        """Decode the next chunk of the task's input, or the notes at its end."""
        self.meter.begin()
        if fed.payload is None:
            return None
        decoded = unpack(fed.payload, fed.leases)
        self.meter.moved(task.usage)
        if fed.last:
            return task.request._note(decoded)
        task.consumed += m.chunk_units(fed.payload.size)
        if task.consumed - task.confirmed >= m.ACK_STEP:
            task.confirmed = task.consumed
            self.outbox.put(m.Consumed(task.attempt_id, task.consumed))
        return self.intake.chunk(task.request, decoded)

    def emit(self, task: Task, value: Any) -> None:
        """Send one chunk."""
        if type(value) is Output and value.value is None:
            task.notes = with_notes(value, task.notes)
            return
        if task.notes is not None:
            value, task.notes = with_notes(value, task.notes), None
        payload, _leases = self._pack(task, value, "chunk")
        self.outbox.put(m.Chunk(task.attempt_id, payload))
        if not task.sent:
            self.outbox.flush()
        task.sent += m.chunk_units(payload.size)
        task.request.paused = task.sent - task.acked >= m.WINDOW

    def complete(self, task: Task, value: Any, stream: bool = False) -> None:
        """Send the task's whole output; or, for a stream, its last chunk and its end."""
        if task.request.cancelled:
            self.drop(task)
            return
        if task.notes is not None:
            value, task.notes = with_notes(value, task.notes), None
        is_notes = type(value) is Output and value.value is None
        if stream and not task.sent and (value is None or is_notes) and self._speaks_text:
            # Text with nothing in it, where merging no chunks would give a list.
            value, stream = Output("", value.meta, value.params) if is_notes else "", False
        if not stream and not task.sent:
            payload, _leases = self._pack(task, value, "output")
            usage = task.usage
            if task.brief and not payload.buffers and usage.detail is None:
                done = m.CompactDone(task.attempt_id, payload.header, usage.compute, usage.transfer)
                self.end(task, done)
            else:
                self.end(task, m.Done(task.attempt_id, payload, usage))
        elif is_notes:
            payload, _leases = self._pack(task, value, "output")
            self.end(task, m.End(task.attempt_id, payload, task.usage))
        else:
            if value is not None:
                self.emit(task, value)
            self.end(task, m.End(task.attempt_id, None, task.usage))

    def _pack(self, task: Task, value: Any, root: str) -> Packed:
        kind = type(value)
        if kind is Output and not (isinstance(value.meta, dict) and isinstance(value.params, dict)):
            raise TypeError("the meta and params of an Output must be dicts")
        if kind is Output or kind is Audio:
            count_output(task.usage, value, task.request.input)
        packed = self._connector.pack(value, root)
        self.meter.moved(task.usage, "chunk" if root == "chunk" else "transfer")
        return packed

    def end(self, task: Task, message: m.Ending) -> None:
        self.outbox.put(message)
        task.over = True
        task.fed = None
        del self.tasks[task.attempt_id]

    def drop(self, task: Task) -> None:
        """End a task that nobody waits for."""
        task.request.cancelled = True
        self.abort(task)
        self.end(task, m.Cancelled(task.attempt_id, task.usage if task.usage.compute else None))
        self.outbox.flush()  # Or a long call could hold this back, and seem to be this task's.

    def abort(self, task: Task) -> None:
        """Let the stage forget a task that it has started."""
        if task.started:
            self.outbox.enter((task.attempt_id,))
            self._call_abort(task)
            self.outbox.leave()

    def _call_abort(self, task: Task) -> None:
        generator, task.generator, task.started = task.generator, None, False
        try:
            if generator is not None:
                generator.close()  # type: ignore[attr-defined]
            self.stage.abort(task.request)
        except Exception:
            log.exception("aborting request %s raised", task.request.id)

    def fail(self, task: Task, error: BaseException) -> None:
        if task.generator is None and task.fed is None and not task.sent:
            task.started = False  # Its only call has raised, so the stage holds nothing for it.
        self.fail_together([task], error)

    def fail_together(self, tasks: list[Task], error: BaseException) -> None:
        """Fail the tasks that shared a call, once the stage has cleaned up after it."""
        if shared := len(tasks) > 1:
            fault(error).log()
        failures = [failure(task.attempt_id, error, shared) for task in tasks]
        for task, failed in zip(tasks, failures, strict=True):
            failed.usage = task.usage
        error.__traceback__ = None  # Its frames would pin the request's input.
        if started := [task for task in tasks if task.started]:
            self.outbox.enter_hook(m.RunningHook("abort", failures=failures))
            for task in started:
                self._call_abort(task)
        if shared or failures[0].code == "stage_error":
            self.probe(failures)
        self.outbox.leave()
        for task, failed in zip(tasks, failures, strict=True):
            self.end(task, failed)

    def probe(self, failures: list[m.Failed]) -> None:
        """Stop if the device is lost.

        The failures must not be sent before that is known: the orchestrator would answer them with
        new requests, which would be lost with this worker.
        """
        self.outbox.enter_hook(m.RunningHook("probe_device", failures=failures))
        try:
            self.stage.probe_device()
        except Exception as error:
            self.outbox.leave()
            self.outbox.put_together([*failures, m.DeviceLost(summary(error))])
            self.outbox.flush()
            # To exit now could overtake the message, so wait to be stopped.
            while not any(isinstance(each, m.Stop) for each in self._channel.receive()):
                pass
            raise Stopped from None
        self.outbox.leave()
