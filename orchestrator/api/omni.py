"""`Omni`, the blocking API, and how it feeds prompts to the engine as fast as the stages work."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from operator import attrgetter
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, overload

from orchestrator.api import controls
from orchestrator.api.base import OmniBase
from orchestrator.api.call import GenerateCall, RequestSource
from orchestrator.api.controls import blocking
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.api.sessions import OnPosition, SessionBase
from orchestrator.scheduler.interface import RequestEvent

if TYPE_CHECKING:
    from typing_extensions import Self

_MAX_PROMPT_BYTES = 128 * 2**20  # In flight for one call, once every stage has something to do.
OUTPUT_ORDER = attrgetter("index", "_position")
EventQueue = SimpleQueue[list[RequestEvent]]  # From the engine's thread to the caller's.


class _BlockingGenerate(RequestSource):
    """The methods that `Omni` and its sessions both have."""

    @overload
    def generate(
        self,
        prompts: Any,
        sampling_params_list: Any = None,
        *,
        py_generator: Literal[False] = False,
        use_tqdm: bool = True,
        timeout: float | None = None,
        priority: float = 0,
    ) -> list[OmniRequestOutput]: ...

    @overload
    def generate(
        self,
        prompts: Any,
        sampling_params_list: Any = None,
        *,
        py_generator: Literal[True],
        use_tqdm: bool = True,
        timeout: float | None = None,
        priority: float = 0,
    ) -> Generator[OmniRequestOutput, None, None]: ...

    def generate(
        self,
        prompts: Any,
        sampling_params_list: Any = None,
        *,
        py_generator: bool = False,
        use_tqdm: bool = True,
        timeout: float | None = None,
        priority: float = 0,
    ) -> list[OmniRequestOutput] | Generator[OmniRequestOutput, None, None]:
        """One output for each prompt and final stage: in order, or yielded as they complete.

        `prompts` is one prompt, or an iterable that is read only as fast as the stages work.
        A request that fails ends with an output whose `error` is set, and the others go on.
        """
        events: EventQueue = SimpleQueue()
        call = GenerateCall(self, events.put, sampling_params_list, None, timeout, priority)
        prompts = [prompts] if _is_one_prompt(prompts) else prompts
        outputs = _run(call, events, prompts, py_generator, use_tqdm)
        return outputs if py_generator else sorted(outputs, key=OUTPUT_ORDER)

    def stream(
        self,
        prompt: Any,
        sampling_params_list: Any = None,
        *,
        timeout: float | None = None,
        priority: float = 0,
    ) -> Generator[OmniRequestOutput, None, None]:
        """One request's chunks as they come, and a finished output for each final stage."""
        events: EventQueue = SimpleQueue()
        call = GenerateCall(self, events.put, sampling_params_list, None, timeout, priority, True)
        return _run(call, events, [prompt], lazy=True, use_tqdm=False)


class OmniSession(SessionBase, _BlockingGenerate):
    """Requests that share state: they run in order, on the same replica of each stage."""

    def __enter__(self) -> Self:
        events = SimpleQueue[tuple[str, int, str]]()
        deadline = self._request_slots(lambda *event: events.put(event))
        try:
            while not self._open:
                self._on_event(*events.get(timeout=deadline and max(deadline - monotonic(), 0)))
        except BaseException as error:
            self.close()
            raise self._timed_out() if isinstance(error, Empty) else error from None
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Omni(OmniBase, _BlockingGenerate):
    """Runs a pipeline. It stays open after any call, and several threads may call at once."""

    collective_rpc = blocking(controls.collective_rpc)
    forget_replay = blocking(controls.forget_replay)
    sleep = blocking(controls.sleep)
    wake_up = blocking(controls.wake_up)
    pause_generation = blocking(controls.pause_generation)
    resume_generation = blocking(controls.resume_generation)
    add_lora = blocking(controls.add_lora)
    remove_lora = blocking(controls.remove_lora)
    list_loras = blocking(controls.list_loras)
    set_lora_stack = blocking(controls.set_lora_stack)
    start_profile = blocking(controls.start_profile)
    stop_profile = blocking(controls.stop_profile)
    reload = blocking(controls.reload)

    def is_sleeping(self) -> bool:
        """Whether anything is asleep, or on its way there."""
        return self._engine.sleeping

    def session(
        self, *, timeout: float | None = None, on_position: OnPosition | None = None
    ) -> OmniSession:
        """A session, for `with`, which waits up to `timeout` for a slot in every stage.

        While it waits, `on_position` is told its place in the queue, from 1.
        """
        return OmniSession(self, timeout, on_position)

    def abort(self, request_id: str | Iterable[str]) -> None:
        """End a request with `aborted`. One that has ended already is left alone."""
        self._engine.abort(request_id)

    def check_health(self) -> None:
        """Raise `EngineDeadError` if the engine is closed, or a stage has been given up."""
        self._engine.check_health()


def _run(
    call: GenerateCall, events: EventQueue, prompts: Iterable[Any], lazy: bool, use_tqdm: bool
) -> Generator[OmniRequestOutput, None, None]:
    """Submit the prompts as there is room for them, and yield the outputs as they come.

    If iterating `prompts` raises, a `lazy` caller first gets the outputs of the earlier prompts.
    """
    bar = None
    if use_tqdm:
        from orchestrator.api.progress import ProgressBar

        total = len(prompts) if isinstance(prompts, Sized) else None
        bar = ProgressBar(total=total, unit="prompt", dynamic_ncols=True, miniters=1)
    try:
        unread, may_block = enumerate(prompts), not isinstance(prompts, list | tuple)
        more, prompts_error = True, None
        while True:
            try:
                more = more and submit_more(call, events, unread, may_block)
            except Exception as error:
                if not lazy or call.engine.ended is not None:
                    raise
                more, prompts_error = False, error
            if not call.in_flight:
                break
            for event in events.get():
                output = call.read_event(event)
                if bar is not None and event.last:
                    bar.count(failed=output is not None and output.error is not None)
                if output is not None:
                    yield output
        if prompts_error is not None:
            raise prompts_error
    finally:
        call.abort()
        if bar is not None:
            bar.close()


def submit_more(
    call: GenerateCall, events: EventQueue, unread: Iterator[tuple[int, Any]], may_block: bool
) -> bool:
    """Submit prompts until enough are in flight. Returns False once `unread` is exhausted.

    Prompts go to the engine together, so that it can batch them. But if reading the next one
    `may_block`, each goes at once, and waiting outputs are handed over before more are read.
    """
    in_flight, engine = call.in_flight, call.engine
    least, most = engine.max_in_flight
    requests, more = [], True
    while (count := len(in_flight)) < least or (
        count < most and call.prompt_bytes < _MAX_PROMPT_BYTES and (not may_block or events.empty())
    ):
        if (numbered := next(unread, None)) is None:
            more = False
            break
        if (request := call.make_request(*numbered)) is not None:
            requests.append(request)
        if may_block:
            engine.submit(requests)
            requests = []
    if more:
        engine.wants_max_in_flight = True
    if requests:
        engine.submit(requests)
    return more


def _is_one_prompt(prompts: Any) -> bool:
    """Whether this is a prompt, and not an iterable of them. An array or a tensor is one."""
    if isinstance(prompts, list):
        return False
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return True
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy is not None and isinstance(prompts, numpy.ndarray):
        return prompts.dtype.kind not in "OUT"  # A column of texts is many.
    return torch is not None and isinstance(prompts, torch.Tensor)
