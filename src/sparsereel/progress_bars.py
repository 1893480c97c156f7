"""Makes the progress bars. None is written into a file or a pipe."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(items: Any = None, *, is_shown: bool = True, **options: Any) -> tqdm:
    """Returns a tqdm bar, which by default appears after a second and leaves nothing behind."""
    return tqdm(items, disable=None if is_shown else True, **{"delay": 1, "leave": False, **options})
