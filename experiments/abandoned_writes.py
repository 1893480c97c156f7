"""Keeps a failed save to one message, by hiding the reports of the writes that Orbax abandons.

Orbax closes its event loop when one array fails. Each other array's write then ends with a traceback or a warning, at
any time until the process exits. Hiding those changes the whole process, so only the command does it.
"""

import functools
import logging
import sys
import warnings

from sparsereel.runs.checkpoints.orbax_noise import RedundantOrbaxLogs


@functools.cache
def hide_abandoned_writes() -> None:
    """Hides those reports for the rest of the process, and lets every other report through."""
    logging.getLogger("absl").addFilter(RedundantOrbaxLogs())
    logging.getLogger("asyncio").addFilter(_is_not_an_abandoned_write)
    warnings.filterwarnings("ignore", r"coroutine '.*(async_serialize|_open_and_write).*' was never awaited")
    report = sys.unraisablehook

    def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
        if not _is_a_call_to_a_closed_loop(unraisable):
            report(unraisable)

    sys.unraisablehook = report_others


def _is_not_an_abandoned_write(record: logging.LogRecord) -> bool:
    # A task's message names its code, but of a write in a thread only the traceback does.
    report = logging.Formatter().format(record)
    return not ("never retrieved" in report and "orbax" in report)


def _is_a_call_to_a_closed_loop(unraisable: "sys.UnraisableHookArgs") -> bool:
    if unraisable.exc_traceback is None:
        return False
    caller = unraisable.exc_traceback.tb_frame.f_code.co_name
    return caller == "call_soon_threadsafe" and str(unraisable.exc_value) == "Event loop is closed"
