"""Where each worker runs: its share of the cores, its devices and its environment."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.errors import ConfigError

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PROBE_TIMEOUT_S = 30


class WorkerPlace(msgspec.Struct, frozen=True, kw_only=True):
    stage_id: int
    replica: int
    inline: bool
    threads: int  # An inline worker has no budget: this is all of the cores.
    devices: tuple[str, ...] | None = None  # None is every visible device; empty is the CPU.
    env: dict[str, str] = {}  # To add to the orchestrator's.
    followers: tuple[WorkerPlace, ...] = ()  # In a group, ranks 1 and up. This one is rank 0.


class Placement(msgspec.Struct, frozen=True, kw_only=True):
    workers: tuple[WorkerPlace, ...]
    warnings: tuple[str, ...] = ()


def place(pipeline: Pipeline, *, lenient: bool = False) -> Placement:
    """Place every replica. A missing device raises `ConfigError`, or with `lenient` only warns."""
    cores = usable_cores()
    share = _fair_share(pipeline.stages, cores)
    indexed = any(entry.isdigit() for stage in pipeline.stages for entry in _entries(stage) or ())
    visible = visible_devices() if indexed else ()
    workers: list[WorkerPlace] = []
    warnings: list[str] = []
    for stage in pipeline.stages:
        where = pipeline.where(f"{stage.path}.runtime.devices")
        if problem := _missing_device(stage, visible):
            if not lenient:
                raise ConfigError(f"{where}: {problem}")
            warnings.append(f"{where}: {problem}")
        if stage.runtime.devices and _VISIBLE in stage.runtime.env:
            warnings.append(f"{where}: devices has no effect, as {stage.label} sets {_VISIBLE}.")
        for replica in range(stage.runtime.num_replicas):
            if stage.runtime.process:
                workers.append(_process_worker(stage, replica, share, visible))
            else:
                workers.append(
                    WorkerPlace(
                        stage_id=stage.stage_id, replica=replica, inline=True, threads=cores
                    )
                )
    return Placement(workers=tuple(workers), warnings=tuple(warnings))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a cgroup's quota says so."""
    try:
        cores = len(os.sched_getaffinity(0))
    except AttributeError:  # Linux alone has it.
        cores = os.cpu_count() or 1
    return max(1, int(min([cores, *_cgroup_quotas(root)])))


def visible_devices() -> tuple[str, ...]:
    """What `devices` indexes. Asking the driver is slow, so a list that is set is believed."""
    if _VISIBLE in os.environ:
        return _split_visible(os.environ[_VISIBLE])
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_S,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    count = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    return tuple(map(str, range(count)))


def _process_worker(
    stage: StageSpec, replica: int, share: int, visible: Sequence[str]
) -> WorkerPlace:
    runtime = stage.runtime
    # Torch prefers MKL's variable to OpenMP's, so the ones we add follow one that the user set.
    threads = (
        _count(runtime.env.get(THREAD_VARIABLES[0]))
        or runtime.threads
        or _count(os.environ.get(THREAD_VARIABLES[0]))
        or share
    )
    insist = runtime.threads is not None or THREAD_VARIABLES[0] in runtime.env
    env = {name: str(threads) for name in THREAD_VARIABLES if insist or not os.environ.get(name)}
    if (entries := _entries(stage)) is not None:
        mine = _deal(entries, replica, runtime.num_replicas)
        env[_VISIBLE] = ",".join(_look_up(entry, visible) or entry for entry in mine)
    env |= runtime.env
    return WorkerPlace(
        stage_id=stage.stage_id,
        replica=replica,
        inline=False,
        threads=threads,
        devices=_split_visible(env[_VISIBLE]) if _VISIBLE in env else None,
        env=env,
    )


def _fair_share(stages: Sequence[StageSpec], cores: int) -> int:
    """The cores that no stage has claimed, over the workers that claim none."""
    runtimes = [stage.runtime for stage in stages if stage.runtime.process]
    claimed = sum((runtime.threads or 0) * runtime.num_replicas for runtime in runtimes)
    sharing = sum(runtime.num_replicas for runtime in runtimes if runtime.threads is None)
    return max(1, (cores - claimed) // max(1, sharing))


def _count(text: str | None) -> int | None:
    first = (text or "").partition(",")[0].strip()  # OpenMP takes a count for each nesting level.
    return int(first) if first.isdecimal() else None


def _entries(stage: StageSpec) -> list[str] | None:
    devices = stage.runtime.devices
    if devices is None or _VISIBLE in stage.runtime.env:
        return None
    return [] if devices == "cpu" else devices.split(",")


def _deal(entries: list[str], replica: int, replicas: int) -> list[str]:
    """Replicas take equal runs of the list, or share its devices in turn if it is too short."""
    if 0 < len(entries) < replicas:
        return [entries[replica % len(entries)]]
    run = entries[replica * len(entries) // replicas : (replica + 1) * len(entries) // replicas]
    return list(dict.fromkeys(run))  # CUDA hides every device if its list repeats one.


def _look_up(entry: str, visible: Sequence[str]) -> str | None:
    if not entry.isdigit():
        return entry  # A UUID.
    return visible[int(entry)] if int(entry) < len(visible) else None


def _missing_device(stage: StageSpec, visible: Sequence[str]) -> str | None:
    missing = [entry for entry in _entries(stage) or () if _look_up(entry, visible) is None]
    if not missing:
        return None
    asked = f"{stage.label} asks for device {missing[0]}"
    on_cpu = "--set '*.runtime.devices=cpu'"
    if not visible:
        return f"{asked}, but no GPU is visible. To run on the CPU, use {on_cpu}."
    return (
        f"{asked}, but the last visible one is {len(visible) - 1}. "
        f"Use --set {stage.name}.runtime.devices=0, or for the CPU {on_cpu}."
    )


def _split_visible(text: str) -> tuple[str, ...]:
    """CUDA stops reading the list at an entry such as -1."""
    devices = []
    for entry in map(str.strip, text.split(",")):
        if not entry or entry.startswith("-"):
            break
        devices.append(entry)
    return tuple(devices)


def _cgroup_quotas(root: Path) -> list[float]:
    """The limits, in cores, on this process's cgroup and on each one above it."""
    mount = root / "sys/fs/cgroup"
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            if controllers:  # Version 1.
                folder = mount / "cpu" / level
                limit = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                limit = _read(mount / level / "cpu.max").split()
            if len(limit) == 2 and all(_count(number) for number in limit):
                quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
