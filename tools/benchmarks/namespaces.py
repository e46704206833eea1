"""Hosts on one Linux machine: each has its own network, mounts, process ids and name.

A host has no route but to those that it is linked with. Its namespaces have no names, and last only
while its first process reads a pipe of ours, so even `kill -9` leaves nothing behind.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_UNSHARE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc")
_CLONE_NEWNET = 0x40000000


@cache
def obstacle(*programs: str) -> str | None:
    """Why hosts can't be made here, or these programs can't be run in them."""
    if missing := [p for p in ("unshare", "nsenter", "ip", *programs) if not shutil.which(p)]:
        return f"needs the programs {', '.join(missing)} (util-linux, iproute2, nftables)"
    trial = [*_UNSHARE, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        return "needs root, to make namespaces and join them with veth"
    return None


@cache
def offline() -> tuple[str, ...] | None:
    """A command prefix that leaves only loopback networking, or None if this user can't do that."""
    # The shell stays, as the first process: when that ends, the kernel kills the rest.
    # Its own /dev/shm goes with it, since a peer that is killed leaves files there.
    line = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$@"; exit'
    script = ("--kill-child", "sh", "-c", line, "sh")
    if shutil.which("unshare"):
        for user in ((), ("--map-root-user",)):
            prefix = (*_UNSHARE, *user, *script)
            if not subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
                return prefix
    return None


class Host:
    def __init__(self, name: str, address: str) -> None:
        self.name, self.address = name, address
        script = (
            f"ip link set lo up && ip address add {address}/32 dev lo && "
            f"echo {name} > /proc/sys/kernel/hostname && mount -t tmpfs tmpfs /dev/shm && "
            "echo ready && exec cat"
        )
        self._holder = subprocess.Popen(
            [*_UNSHARE, "--kill-child", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout is not None
        if not self._holder.stdout.readline():
            self.close()
            raise RuntimeError(f"the host {name} could not be made")
        self.pid = self._holder.pid
        own = f"/proc/{self.pid}/ns"
        self._network = f"{own}/net"
        self.prefix = ["nsenter", f"--net={own}/net", f"--mount={own}/mnt", f"--uts={own}/uts"]
        self.prefix += [f"--pid={own}/pid_for_children", "--"]

    def run(self, script: str) -> str:
        command = [*self.prefix, "sh", "-ec", script]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def link(self, other: Host) -> None:
        """Connect two hosts by veth. Each host's device is named after the other host."""
        ends = [other.name, "netns", str(self.pid), "type", "veth", "peer", "name"]
        ends += [self.name, "netns", str(other.pid)]
        subprocess.run(["ip", "link", "add", "name", *ends], check=True)
        for near, far in ((self, other), (other, self)):
            route = f"{far.address} dev {far.name} src {near.address}"
            near.run(f"ip link set dev {far.name} up; ip route add {route}")

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Put this thread on the host's network. What it starts meanwhile stays there."""
        with open("/proc/thread-self/ns/net") as home, open(self._network) as there:
            _enter(there.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())

    def close(self) -> None:
        """End the host abruptly: the kernel kills every process in it."""
        self._holder.kill()
        if self._holder.returncode is None:
            self._holder.communicate()


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
