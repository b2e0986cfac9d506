"""Checked downloads. gdown retries, resumes and shows progress, with certifi's certificates."""

import concurrent.futures
import contextlib
import hashlib
import logging
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from bcl_jax.common.files import lock_if_possible

ANSWER_SECONDS = 8.0
"""A server that sends no first answer in this time counts as no network."""
STALL_SECONDS = 30.0
"""A transfer that is silent for this long is resumed on a new connection."""
RETRIES = 20

_AGENT = "bcl-jax"
_log = logging.getLogger(__name__)


class DownloadError(Exception):
    """A file did not arrive. The caller knows what else the user can do."""

    def __init__(self, url: str, cause: object) -> None:
        super().__init__(f"{url} could not be downloaded ({cause})")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_reachable(url: str) -> None:
    """Fails within seconds if there is no network, where a download would retry for minutes."""
    import requests  # Local files need not wait for it.

    # In a thread, since a time-out skips the name look-up and starts again for each address.
    answer: concurrent.futures.Future[object] = concurrent.futures.Future()

    def ask() -> None:
        try:
            answer.set_result(
                requests.head(url, headers={"User-Agent": _AGENT}, timeout=2 * ANSWER_SECONDS)
            )
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        answer.result(ANSWER_SECONDS)
    except OSError as error:
        raise DownloadError(url, str(error) or "no answer") from None


@contextlib.contextmanager
def alone(folder: Path) -> Iterator[None]:
    """Lets one process at a time download into `folder`. The others wait for it."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_if_possible(folder / ".lock", blocking=False))
        except filelock.Timeout:
            _log.info("Waiting for another process, which downloads into %s", folder)
            stack.enter_context(lock_if_possible(folder / ".lock", blocking=True))
        yield


def _transfer(url: str, path: Path, size: int) -> None:
    import gdown  # Local files need not wait for it.
    import requests

    def check_size(received: int, total: int | None) -> None:
        if received > size:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise DownloadError(url, f"the server sends more than the file's {size:,} bytes")

    try:
        gdown.download(
            url,
            str(path),
            resume=True,
            retries=RETRIES,
            timeout=STALL_SECONDS,
            progress=check_size,
            use_cookies=False,
            user_agent=_AGENT,
        )
    except (gdown.DownloadError, requests.RequestException) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        if any(part.stat().st_size for part in path.parent.iterdir()):
            cause += f". The next try resumes it, unless you delete {path.parent}"
        raise DownloadError(url, cause) from None


def download(url: str, path: Path, size: int, checksum: str) -> bool:
    """Puts the file with this size and SHA-256 sum at `path`, atomically.

    Returns:
        Whether this process fetched it, and not another that it waited for.
    """
    check_reachable(url)  # Before the lock, or a job's processes would fail one after the other.
    with alone(path.parent):
        if path.is_file():
            return False
        unchecked = path.with_name(f"{path.name}.partial") / "file"
        unchecked.parent.mkdir(exist_ok=True)
        _transfer(url, unchecked, size)
        try:
            if (received := unchecked.stat().st_size) < size:
                raise DownloadError(
                    url,
                    f"only {received:,} of {size:,} bytes arrived: the connection was cut, "
                    "or the server sent a page in place of the file",
                )
            if sha256(unchecked) != checksum:
                raise DownloadError(url, "what arrived has the wrong checksum")
            unchecked.replace(path)
        finally:
            shutil.rmtree(unchecked.parent)
    return True
