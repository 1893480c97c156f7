"""Hides what Orbax logs during a save about expected things, and about failures that it also raises."""

import contextlib
import logging
from collections.abc import Iterator

# Orbax warns at every save that does not use its OCDBT format, and logs a traceback for a failure that it also raises.
_REDUNDANT = ("Skipping merge of OCDBT checkpoints", "Handler Commit operations", "run() raised an exception")


class RedundantOrbaxLogs(logging.Filter):
    """Drops those records, when it is added to the `absl` logger."""

    def filter(self, record: logging.LogRecord) -> bool:
        return not any(text in str(record.msg) for text in _REDUNDANT)


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hides Orbax's redundant logs during the block, and then leaves logging as it was."""
    logger, log_filter = logging.getLogger("absl"), RedundantOrbaxLogs()
    logger.addFilter(log_filter)
    try:
        yield
    finally:
        logger.removeFilter(log_filter)
