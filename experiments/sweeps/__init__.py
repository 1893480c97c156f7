"""The packaged sweeps. A sweep is a Python file whose `get_sweep()` returns a `Sweep`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

type Changes = Mapping[str, Any]  # by dotted key


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    config: str  # as for `--config`
    arms: Mapping[str, Changes]  # by name. The others are compared with the first
    seeds: Sequence[int] = (0,)
    shared: Changes = dataclasses.field(default_factory=dict)  # for every run, unless the command line overrides them
    trunk: Changes | None = None  # for one run that is trained first, and from whose weights all the others start
