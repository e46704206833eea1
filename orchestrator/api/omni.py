"""The blocking front."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Mapping, Sized
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, overload

from orchestrator.api import controls, pacing, profiles
from orchestrator.api.call import Call
from orchestrator.api.front import Front
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.api.pending import blocking
from orchestrator.api.sessions import OnPosition, SessionBase
from orchestrator.scheduler.interface import (
    SessionHandle,
)

if TYPE_CHECKING:
    from typing_extensions import Self


class _Generates:
    """The calls that an `Omni` and its sessions both offer."""

    def _target(self) -> tuple[Front, SessionHandle | None]:
        raise NotImplementedError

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
        inbox = pacing.Inbox()
        front, session = self._target()
        call = Call(front, inbox, sampling_params_list, None, timeout, priority, False, session)
        prompts = [prompts] if _is_one(prompts) else prompts
        bar = None
        if use_tqdm:
            from orchestrator.api.progress import Bar

            bar = Bar(len(prompts) if isinstance(prompts, Sized) else None)
        outputs = pacing.run(call, inbox, prompts, py_generator, bar)
        return outputs if py_generator else sorted(outputs, key=pacing.IN_ORDER)

    def stream(
        self,
        prompt: Any,
        sampling_params_list: Any = None,
        *,
        timeout: float | None = None,
        priority: float = 0,
    ) -> Generator[OmniRequestOutput, None, None]:
        """One request's chunks as they come, and a finished output for each final stage."""
        inbox = pacing.Inbox()
        front, session = self._target()
        call = Call(front, inbox, sampling_params_list, None, timeout, priority, True, session)
        return pacing.run(call, inbox, [prompt])


class Session(SessionBase, _Generates):
    """Requests that share state: they run in order, on the same replica of each stage."""

    def __enter__(self) -> Self:
        news = SimpleQueue[tuple[str, int, str]]()
        deadline = self._ask(lambda *said: news.put(said))
        try:
            while not self._hear(*news.get(timeout=deadline and max(deadline - monotonic(), 0))):
                pass
        except BaseException as error:
            self.close()
            raise self._timed_out() if isinstance(error, Empty) else error from None
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Omni(Front, _Generates):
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
    start_profile = blocking(profiles.start_profile)
    stop_profile = blocking(profiles.stop_profile)
    reload = blocking(controls.reload)

    def is_sleeping(self) -> bool:
        """Whether anything is asleep, or on its way there."""
        return self._engine.controller.sleep.sleeping

    def session(
        self, *, timeout: float | None = None, on_position: OnPosition | None = None
    ) -> Session:
        """A session, for `with`, which waits up to `timeout` for a slot in every stage.

        While it waits, `on_position` is told its place in the queue, from 1.
        """
        return Session(self, timeout, on_position)

    def _target(self) -> tuple[Front, None]:
        return self, None

    def abort(self, request_id: str | Iterable[str]) -> None:
        """End a request with `aborted`. One that has ended already is left alone."""
        self._abort(request_id)

    def check_health(self) -> None:
        """Raise `EngineDeadError` if the engine is closed, or a stage has been given up."""
        self._check_health()


def _is_one(prompts: Any) -> bool:
    """Whether this is a prompt, and not an iterable of them. An array or a tensor is one."""
    if isinstance(prompts, list):
        return False
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return True
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy is not None and isinstance(prompts, numpy.ndarray):
        return prompts.dtype.kind not in "OUT"  # A column of texts is many.
    return torch is not None and isinstance(prompts, torch.Tensor)
