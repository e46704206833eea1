"""The scheduler's records.

A *request* is one prompt. A *task* is one attempt to run one stage for it. Stages joined by
streaming edges run at the same time, so their tasks form a *team*, which is placed, cancelled and
retried as one. Shared memory is held by reference: a `Result` keeps its slots leased.

A `Struct` is quicker to make than a dataclass, and slower to change. So the records that last, and
change at every task, are dataclasses.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from heapq import heapify, heappush
from itertools import islice
from math import inf
from typing import Any, Final, Literal
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec import field as msgspec_field

from orchestrator.config.graph import StageSpec
from orchestrator.errors import RequestFailed
from orchestrator.wire.messages import (
    WHOLE,
    WINDOW,
    Payload,
    RpcReply,
    Run,
    Running,
    ToWorker,
    Value,
)

# A task's state.
QUEUED: Final = 0
RUNNING: Final = 1
OVER: Final = 2

CALLER_BUFFER: Final = 4 * WINDOW


class Result(Struct, gc=False):
    """A prompt, a chunk or a stage's output, unopened."""

    value: Value
    size: int
    leases: tuple[Any, ...] = ()  # Each has an `offset` and a `size`.
    companions: dict[str, Value] | None = None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One stage, or the caller as the source of a streamed prompt."""

    spec: StageSpec
    position: int = -1
    stepped: bool = False
    exact: bool = False  # Its workers hold one batch, and never more.
    readers: list[Node] = field(default_factory=list)
    # Those that stream from it, directly or not.
    followers: list[Node] = field(default_factory=list)
    # The stages whose queues a task here, with its team, will add to.
    gates: list[Node] = field(default_factory=list)
    workers: list[Worker] = field(default_factory=list)
    # A heap, which also holds ended tasks.
    queue: list[QueueEntry] = field(default_factory=list)
    # Heaps of sessions' tasks that were taken from `queue`, by the workers that they wait for.
    session_queues: dict[tuple[Worker, ...], list[QueueEntry]] = field(default_factory=dict)
    queued: int = 0
    queued_bytes: int = 0
    at_joins: int = 0  # This stage's results that wait at a join for another's.
    join_bytes: int = 0
    completed: int = 0
    failed: int = 0
    busy_s: float = 0.0
    failed_s: float = 0.0  # Compute time of the tasks that failed, were aborted or were lost.

    def queues(self) -> list[list[QueueEntry]]:
        return [self.queue, *self.session_queues.values()]


class Route(Struct, eq=False):
    """A node's place in the part of the graph that one kind of request needs."""

    node: Node
    position: int
    mode: int = WHOLE
    final: bool = False
    joins: int = 1  # How many sources it waits for.
    readers: list[tuple[Route, int]] = []  # Those that take the whole result, and as which input.
    followers: list[Route] = []  # Those that take the chunks as they come.
    onward: Route | None = None  # Its only reader, if a batch may go there.


class Plan(Struct, frozen=True):
    prompt: Route
    finals: int
    streamed: bool
    nodes: frozenset[Node]


class WorkerLimits(Struct, frozen=True):
    """What `hangs` needs to know of a worker."""

    batch: int = 1  # The most requests in one call of the stage.
    load_s: float = 0.0  # How long its constructor and warm-up took.
    hook_s: float = inf  # For a hook, if the stage has no `timeout_s`.
    killable: bool = True  # False for a thread.


@dataclass(slots=True)
class Abandoned:
    """The work that a worker is in, and that nobody wants."""

    work: Running
    since: float
    blocks_others: bool = False


# A call is "wanted" until its caller stops waiting, or "timed" if that caller gave a timeout.
# A "control" is the engine's own, such as sleep.
CallState = Literal["wanted", "timed", "abandoned", "control"]


@dataclass(eq=False, slots=True, repr=False)
class Worker:
    """One start of one replica."""

    node: Node
    base: int  # The least credit: what it takes to keep a slow stage busy.
    credit: int
    epoch: int = 0
    limits: WorkerLimits = field(default_factory=WorkerLimits)
    closed: bool = False  # It takes no new work: it is catching up, or draining.
    sessions: dict[Session, None] = field(default_factory=dict)
    # By attempt, until the worker has answered; cancelled ones too.
    held: dict[int, StageTask] = field(default_factory=dict)
    batches: deque[TaskBatch] = field(default_factory=deque)  # Those that it holds, in order.
    load: int = 0  # Held tasks that have all their input, and the requests in those batches.
    open: int = 0  # Held tasks that await more.
    solo: StageTask | None = None  # A suspect, which must be alone.
    # By slot, a lease for each time that it was sent there.
    pinned: dict[int, list[Any]] = field(default_factory=dict)
    inbox: list[ToWorker] = field(default_factory=list)  # The next frames.
    control: list[ToWorker] = field(default_factory=list)
    busy: float = 0.0  # Seconds and bytes since a task last ended.
    moved: int = 0
    seconds_each: float = 0.0
    calls: dict[int, CallState] = field(default_factory=dict)  # Unanswered ones, by number.
    served: bool = False
    # The rest is for `hangs`.
    heard_at: float = 0.0  # The time of its last report; or of getting work, if it had none.
    running: Running = ()  # As of that report, as is the next.
    call: int = 0
    running_since: float = 0.0
    deadline: float = inf
    # For each cancelled attempt that it holds, the latest attempt that had been issued by then.
    cancelled: dict[int, int] = field(default_factory=dict)
    abandoned: Abandoned | None = None
    avoided: bool = False  # It has not left abandoned work promptly, so it gets no new work.
    restarting: bool = False  # A restart waits for it to be idle.
    stuck: str | None = None  # Why it is past a time limit. Follows "its worker".

    @property
    def holds(self) -> int:
        """How many attempts it has yet to answer."""
        return len(self.held) + sum(len(each.requests) for each in self.batches)


class Session(Struct, eq=False):
    """Requests that run one at a time, in order, on the same worker of each stage."""

    sink: Any
    wants_place: bool = True  # Its caller follows its place in the queue.
    number: int = 0  # Its name on the workers. A reset gives it another.
    place: int = 0  # In the queue for slots, from 1, as its caller was last told.
    workers: dict[Node, Worker] = {}  # Empty unless it is open.
    requests: OrderedDict[Request, None] = msgspec_field(default_factory=OrderedDict)
    deferred: dict[Request, None] = {}  # Those of the board's `deferred` that are its own.
    over: str | None = None  # Why it takes no more requests.


class Request(Struct, eq=False, gc=False):
    """Hidden from the garbage collector, which would take a seventh of a small request's time.

    So whatever leads back to it must be cleared when it ends, or when the engine does.
    """

    id: str
    index: int
    prompt: Result | None  # None once it has ended.
    plan: Plan
    params: tuple[Payload | None, ...]  # By position of the stage.
    sink: Any  # The caller's; the scheduler only hands it back.
    born: float
    priority: float = 0
    timeout: float | None = None
    wants_chunks: bool = False
    bounded: bool = False  # `max_queued` applies.
    session: Session | None = None
    text: str | None = None  # The prompt's, for the caller.
    usage: list[Any] = []  # The fields of an `Account` for each task, end to end.
    leg: BatchStats | None = None  # Stands for `usage`, if it has gone all the way in a batch.
    order: int = 0
    finals_left: int = 0
    delivered: bool = False
    tasks: dict[StageTask, None] = {}  # Queued or running.
    joins: dict[Route, dict[int, tuple[Node, Result | None]]] | None = None
    deaths: dict[tuple[Node, int], int] | None = None  # Suspects, and their deaths alone.
    unread: int = 0  # Units of chunks that the caller has not taken.
    buffer: int = CALLER_BUFFER  # How many there may be before it is stalled.
    draining: bool = False  # An operation waits for it to end.
    read_at: float = 0.0  # When the caller last took some.
    stalled: bool = False
    silenced: bool = False  # Aborted, so the chunks that its caller has not read are dropped.
    source: StageTask | None = None  # A streamed prompt, until it ends.


class TrackedRequest(Request, gc=True, weakref=True):
    """A request in a session, or whose caller reads chunks. References to it outlast its end."""


class StageTask(Struct, eq=False):
    request: Request
    route: Route
    inputs: tuple[Result | None, ...]
    size: int
    mode: int
    queued_at: float = 0.0
    state: int = QUEUED
    attempt_id: int = 0
    worker: Worker | None = None
    team: StreamGroup | None = None
    gather: Gather | None = None
    item: int = 0  # Its place in the gather.
    stream: Stream | None = None
    source: StageTask | None = None  # Whose chunks it awaits.
    solo: bool = False
    parked: bool = False
    recalled: bool = False
    consumed: int = 0

    def leads_queue(self) -> bool:
        """Whether it stands in its stage's queue. A team stands there as its first member."""
        return self.state == QUEUED and (self.team is None or self is self.team.members[0])


@dataclass(eq=False, slots=True, repr=False)
class TaskBatch:
    """Requests of consecutive `order` and one priority, at one stage."""

    route: Route
    requests: list[Request]
    sizes: list[int]
    inputs: list[bytes]  # Empty at the first stage, which takes the prompts.
    leg: BatchStats | None  # The last that they have finished.
    queued_at: float
    state: int = QUEUED
    worker: Worker | None = None
    attempt_id: int = 0  # Its first request's. The others' follow.

    def split(self, at: int) -> TaskBatch:
        """Keep the requests before `at`, and return the rest."""
        rest = TaskBatch(
            self.route, self.requests[at:], self.sizes[at:], self.inputs[at:],
            self.leg, self.queued_at, self.state, self.worker, self.attempt_id + at,
        )  # fmt: skip
        self.requests, self.sizes, self.inputs = (
            self.requests[:at],
            self.sizes[:at],
            self.inputs[:at],
        )
        return rest


QueueEntry = tuple[
    float, int, int, StageTask | TaskBatch
]  # By priority, request, and then arrival.


class BatchStats(Struct):
    """The accounts of a batch at one stage, as columns."""

    previous: BatchStats | None
    first: int  # The `order` of its first request.
    position: int
    epoch: int
    queued: float
    ended: float
    compute: list[float]
    transfer: list[float]
    bytes_in: list[int]
    bytes_out: list[int]

    def account_of(self, order: int, request_id: str = "") -> tuple[Any, ...]:
        at = order - self.first
        return (
            self.position, self.compute[at], self.transfer[at], self.queued, self.ended,
            self.bytes_in[at], self.bytes_out[at], None, None, request_id, self.epoch,
        )  # fmt: skip

    def usage_of(self, order: int) -> list[Any]:
        """One request's accounts, as `Request.usage` holds them, from this stage back."""
        usage: list[Any] = []
        leg: BatchStats | None = self
        while leg is not None:
            usage += leg.account_of(order)
            leg = leg.previous
        return usage


class Stream(Struct, eq=False):
    """The chunks of one task's output."""

    followers: list[StageTask] = []
    log: list[Result] = []  # Kept only for those that want the whole.
    log_bytes: int = 0
    first_at: float | None = None
    bytes: int = 0
    sent: int = 0
    acked: int = 0
    heard: bool = False  # The caller has had a chunk, so it can't be run again.


class StreamGroup(Struct, eq=False):
    head: Route
    inputs: tuple[Result | None, ...]
    size: int
    members: list[StageTask] = []  # This attempt's, the one that is queued first.
    done: dict[Route, Result | None] = {}  # None where the chunks were not kept.
    heard: bool = False


class Gather(Struct, eq=False):
    """The items of a `for_each`; or a prompt (the first) and its companions."""

    results: list[Result | None]
    left: int
    prompts: list[Result] = []
    names: list[tuple[str, str]] = []
    size: int = 0
    timed: bool = False
    # For items: their `Share`, the leases that it needs, and the workers that have been sent it.
    common: Run | None = None
    common_leases: tuple[Any, ...] = ()
    sharers: dict[Worker, None] = {}


class Event(Struct, gc=False):
    """News for a caller. Each request has exactly one that is `last`."""

    request: Request
    kind: Literal["output", "chunk", "progress", "window", "error", "refused", "end"]
    at: float
    position: int = -1
    result: Result | None = None
    last: bool = False
    error: RequestFailed | None = None
    numbers: tuple[int, ...] = ()


@dataclass(eq=False, slots=True, repr=False)
class SchedulerState:
    """All that the parts of the scheduler share, and the actions that they leave for the loop."""

    nodes: list[Node]  # By position.
    caller: Node
    merge_limit: int
    companion_timeout: float
    now: float = 0.0
    requests: dict[str, Request] = field(default_factory=dict)  # Oldest first.
    # Those that have ended, and whose callers may still be reading their chunks.
    unread: WeakValueDictionary[str, Request] = field(default_factory=WeakValueDictionary)
    submitted: int = 0  # Numbers the requests,
    serial: int = 0  # and this queue entries and attempts.
    batches: dict[TaskBatch, None] = field(default_factory=dict)
    boarding: TaskBatch | None = None  # The one that the next request may join.
    # A heap of deadlines: a request's own; with a stage, its companions'; with `caller`, a drain's.
    timers: list[tuple[float, int, Request, Node | None]] = field(default_factory=list)
    given_up: dict[Node, str] = field(default_factory=dict)  # Stages with no replica left, and why.
    holding: bool = False  # New requests wait in `deferred`, outside the graph.
    deferred: dict[Request, None] = field(default_factory=dict)
    # Sessions that wait for slots, oldest first. A plain dict finds its first key ever more slowly.
    lobby: OrderedDict[Session, None] = field(default_factory=OrderedDict)
    lobby_exits: int = 0  # How many have left the lobby, and how many had when it was last told.
    lobby_exits_told: int = 0
    lobby_shut: bool = False
    turns: dict[Session, None] = field(default_factory=dict)  # Those whose next request may be due.
    events: list[Event] = field(default_factory=list)
    news: list[tuple[Session, Literal["place", "open", "lost"]]] = field(default_factory=list)
    answers: list[tuple[RpcReply, Result | None]] = field(default_factory=list)
    usage: list[tuple[Any, ...]] = field(default_factory=list)  # Each is an `Account`'s fields.
    legs: list[tuple[BatchStats, list[Request]]] = field(default_factory=list)
    dirty: dict[Worker, None] = field(default_factory=dict)  # Those with messages to send.
    # Those with a deadline, in a hook, or holding a cancelled task.
    watched: dict[Worker, None] = field(default_factory=dict)
    quiescing: bool = False  # A sleep waits for every worker to be idle.
    hung: list[Worker] = field(default_factory=list)  # Those to kill.

    @property
    def waiting(self) -> int:
        """How many requests no stage is working on. What was sent ahead to a worker waits too."""
        at_work, in_convoys = set[Request](), 0
        for worker in (worker for node in self.nodes for worker in node.workers):
            # It works on one batch, and beside that on its streams, which are no load.
            first = islice(worker.held.values(), worker.base + worker.holds - worker.load)
            at_work.update(task.request for task in first if task.state == RUNNING)
            if worker.batches:
                room = max(worker.base - len(worker.held), 0)
                in_convoys += min(worker.holds - len(worker.held), room)
        return len(self.requests) - len(at_work) - in_convoys

    def tell(self, worker: Worker, message: ToWorker) -> None:
        worker.inbox.append(message)
        self.dirty[worker] = None

    def set_timer(self, seconds: float, request: Request, node: Node | None) -> None:
        if len(self.timers) > 4 * len(self.requests) + 64:
            self.timers[:] = [timer for timer in self.timers if timer[2].prompt is not None]
            heapify(self.timers)
        self.serial += 1
        heappush(self.timers, (self.now + seconds, self.serial, request, node))
