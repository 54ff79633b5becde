"""The one way of writing a file: all of it, and where possible in one step."""

import errno
import io
import itertools
import os
import platform
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeAlias

PathOrFile: TypeAlias = str | os.PathLike[str] | IO[bytes]

# These name a file that is already open, whose holder would not see a replacement.
_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/")
_OWN_DRAFTS = f".faltung-{zlib.crc32(platform.node().encode()):08x}-"
# A lock may not show on other machines, so their drafts are left alone for this long.
_ABANDONED_SECONDS = 24 * 3600
# Without a bound, filling a folder would take quadratic time.
_MAX_LISTED = 2000


def binary(op: str, file: IO[bytes], method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"{op}: expected a path or a binary file, but got {type(file).__name__}")
    return file


@contextmanager
def replacing(target: PathOrFile, op: str = "save") -> Iterator[IO[bytes]]:
    """An empty, seekable file. Its content reaches `target` if the block succeeds, and not before.

    A regular file is replaced in one step. An open file, a pipe or a device is written to.
    """
    if not isinstance(target, str | os.PathLike):
        binary(op, target, "write")
        yield (buffer := io.BytesIO())
        _write_all(target, buffer.getbuffer())
        return
    path = Path(target).absolute()
    try:
        if _is_replaceable(path):
            with _draft_of(path.resolve()) as file:
                yield file
        else:
            yield (buffer := io.BytesIO())
            path.write_bytes(buffer.getbuffer())
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(target)) from None


def _is_replaceable(path: Path) -> bool:
    try:
        path.stat()  # `exists` would hide a loop of links
    except FileNotFoundError:
        return True
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return path.is_file() and not str(path).startswith(_DESCRIPTORS)


def _write_all(file: IO[bytes], data: memoryview) -> None:
    """An unbuffered file takes what fits, and raises the cause only on the next call."""
    while data:
        count: int | None = file.write(data)
        if count is None and not isinstance(file, io.RawIOBase):
            break  # a writer that does not count
        if not count:
            raise BlockingIOError(errno.EAGAIN, f"the file did not take the last {len(data)} bytes")
        data = data[count:]
    if hasattr(file, "flush"):
        file.flush()


@contextmanager
def _draft_of(target: Path) -> Iterator[IO[bytes]]:
    _remove_abandoned_drafts(target.parent)
    with ExitStack() as cleanup:
        while True:
            draft = target.with_name(f"{_OWN_DRAFTS}{secrets.token_hex(8)}.tmp")
            cleanup.callback(_remove, draft)
            file = cleanup.enter_context(draft.open("xb"))
            is_locked = _lock(file, wait=True)
            if draft.exists():  # until it was locked, another save could take it for abandoned
                break
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(target, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())
        if not is_locked:
            file.close()  # Windows renames no open file
        draft.replace(target)


def _remove(draft: Path) -> None:
    with suppress(OSError):
        draft.unlink()


def _lock(file: IO[bytes], wait: bool) -> bool:
    """Whether a lock was had. It ends when the file is closed or the process is killed."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _remove_abandoned_drafts(folder: Path) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MAX_LISTED):
            if entry.name.startswith(".faltung-") and entry.name.endswith(".tmp"):
                with suppress(OSError):
                    if time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS:
                        _remove(Path(entry))
                    elif entry.name.startswith(_OWN_DRAFTS):
                        with Path(entry).open("r+b") as file:
                            if _lock(file, wait=False):
                                _remove(Path(entry))
