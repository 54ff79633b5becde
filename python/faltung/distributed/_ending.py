"""Ending the whole job when one rank fails, and not before all are done when none does."""

import atexit
import dis
import math
import os
import sys
import time
import traceback
from contextlib import suppress
from types import FrameType, TracebackType
from typing import NoReturn

from faltung.distributed._job import END, EXIT, Job

# Time for the launcher to pass on what was printed, before it kills its processes.
_LAST_WORDS_SECONDS = 0.2


def watch(job: Job) -> None:
    """Hooks into the ways in which Python ends. The launcher sees to a rank that is killed."""
    *_, (script, _) = traceback.walk_stack(sys._getframe())
    report = sys.excepthook

    def on_error(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != job.process:
            report(kind, error, trace)
            return
        try:
            report(kind, error, trace)
        finally:
            _abort(job, f"{kind.__name__}: {error}")

    def on_exit() -> None:
        if os.getpid() == job.process and not job.world.is_closed():
            job.world.timeout = math.inf  # another rank may have a long epilogue
            try:
                job.meet(END if _has_returned(script) else EXIT)
            except BaseException as error:
                _abort(job, str(error))

    sys.excepthook = on_error
    atexit.register(on_exit)


def _has_returned(frame: FrameType) -> bool:
    """Tells a script that ran to its end from one that left by `SystemExit`.

    The other ranks train on without the first kind, which has merely run out of batches, but must
    stop for the second. Python shows `SystemExit` to no hook, and wrapping `sys.exit` would miss
    `raise SystemExit`. So this looks at the instruction at which the outermost frame stopped.
    """
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _abort(job: Job, cause: str) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stderr.write(f"faltung: rank {job.world.rank} ends the job: {cause}\n")
        sys.stderr.flush()
        sys.stdout.flush()
    try:
        time.sleep(_LAST_WORDS_SECONDS)
    finally:
        job.world.abort()
