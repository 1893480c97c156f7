"""The packaged sweeps. A sweep is a Python file whose `get_sweep()` returns a `Sweep`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    config: str  # as for `--config`
    arms: Mapping[str, Mapping[str, Any]]  # by name, the dotted keys that each one changes
    seeds: Sequence[int] = (0,)
