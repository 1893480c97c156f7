"""Only the reports of Orbax's abandoned writes are hidden."""

import asyncio
import logging

import pytest
from etils import epath
from orbax.checkpoint._src.path import async_path

from sparsereel.experiments.abandoned_writes import _is_not_an_abandoned_write


def report_of(failing):
    with pytest.raises(OSError) as caught:
        failing()
    message = f"Future exception was never retrieved\nfuture: <Future finished exception={caught.value!r}>"
    return logging.LogRecord("asyncio", logging.ERROR, "", 0, message, (), (caught.type, caught.value, caught.tb))


def test_a_write_in_a_thread_is_known_by_its_traceback(tmp_path):
    path = epath.Path(tmp_path / "missing" / "file")
    assert not _is_not_an_abandoned_write(report_of(lambda: asyncio.run(async_path.write_text(path, "text"))))
    assert _is_not_an_abandoned_write(report_of(lambda: path.write_text("text")))
