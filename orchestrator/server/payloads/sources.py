"""Loads the bytes that a client points at: a data: URL, or an allowed path or URL."""

from __future__ import annotations

import http.client
import os
import stat
from collections.abc import Sequence
from contextlib import closing
from time import monotonic
from urllib.parse import SplitResult, unquote, urlsplit

from orchestrator.media import files
from orchestrator.server.errors import ApiError, client_error, invalid, too_large
from orchestrator.server.settings import Settings

_BLOCK = 2**16


class SourceLoader:
    """Its methods block, so call them off the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._media_folders = [os.path.realpath(each) for each in settings.allowed_local_media_path]
        self._lora_folders = [os.path.realpath(each) for each in settings.allowed_lora_path]
        self._domains = {name.lower() for name in settings.allowed_media_domains}

    def read(self, address: str, where: str) -> bytes:
        scheme = address[:6].partition(":")[0].lower()
        if scheme == "data":
            with client_error(where):
                return files.from_data_url(address, where)
        if scheme in ("http", "https"):
            return self._fetch(address, where)
        if address.startswith("file://"):
            address = unquote(address.removeprefix("file://"))
        path = _resolve_inside(self._media_folders, address, where, "--allowed-local-media-path")
        return self._read_file(path, where)

    def adapter_path(self, path: str, where: str) -> str:
        """The path must exist, or a stage would take it for a model id and download that."""
        found = _resolve_inside(self._lora_folders, path, where, "--allowed-lora-path")
        if not os.path.exists(found):
            raise invalid(f"{where}: there is no such adapter.", where)
        return found

    def _read_file(self, path: str, where: str) -> bytes:
        try:
            with open(path, "rb", opener=_open_safely) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise invalid(f"{where}: that is not an ordinary file.", where)
                self._check_size(status.st_size, where)
                return file.read(status.st_size)
        except OSError as error:
            raise invalid(f"{where}: the file can't be read: {error.strerror}.", where) from None

    def _fetch(self, address: str, where: str) -> bytes:
        """Redirects are not followed: they could lead anywhere."""
        try:
            url = urlsplit(address)
            with closing(self._connect(url, where)) as connection:
                connection.request("GET", f"{url.path or '/'}?{url.query}".removesuffix("?"))
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise invalid(f"{where}: the URL answered {response.status}.", where)
                    return self._download(response, where)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise invalid(f"{where}: the URL can't be fetched: {error}", where) from None

    def _connect(self, url: SplitResult, where: str) -> http.client.HTTPConnection:
        """An allowed host with no port matches only URLs with no port."""
        if url.netloc.lower() not in self._domains or url.hostname is None:
            raise _not_allowed(where, "URL", "--allowed-media-domains")
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        return kind(url.hostname, url.port, timeout=self._settings.stall_timeout)

    def _download(self, response: http.client.HTTPResponse, where: str) -> bytes:
        data, deadline = bytearray(), monotonic() + self._settings.stall_timeout
        while block := response.read1(_BLOCK):
            data += block
            self._check_size(len(data), where)
            if monotonic() > deadline:
                raise TimeoutError("it took longer than --stall-timeout")
        return bytes(data)

    def _check_size(self, size: int, where: str) -> None:
        if size > (limit := self._settings.max_body):
            raise too_large(f"{where} is larger than {limit:,} bytes (--max-body).")


def _resolve_inside(folders: Sequence[str], path: str, where: str, flag: str) -> str:
    """The real path, with links followed. A relative one starts from the first folder."""
    if folders and "\0" not in path and len(path) < 4096:
        real = os.path.realpath(os.path.join(folders[0], path))
        if any(os.path.commonpath((folder, real)) == folder for folder in folders):
            return real
    raise _not_allowed(where, "path", flag)


def _not_allowed(where: str, what: str, flag: str) -> ApiError:
    instead = "Name an adapter that is loaded" if "lora" in flag else "Send a data: URL"
    message = f"{where}: this server does not read that {what}. {instead}, or see {flag}."
    return ApiError(400, "source_not_allowed", message, where)


def _open_safely(path: str, flags: int) -> int:
    """Does not follow a link made since the path was checked, or block on a named pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
