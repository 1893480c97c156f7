"""Reading ahead on another thread."""

import threading

import pytest

from sparsereel.prefetch import read_ahead


def test_the_next_item_is_made_while_this_one_is_used_and_its_error_waits_its_turn():
    has_begun = threading.Event()

    def items():
        yield 0
        has_begun.set()
        yield 1
        raise OSError("the third")

    ahead = read_ahead(items())
    assert next(ahead) == 0 and has_begun.wait(10) and next(ahead) == 1
    with pytest.raises(OSError, match="the third"):
        next(ahead)
