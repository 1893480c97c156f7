"""Holds the packaged sweeps. A sweep is a Python file whose `get_sweep()` returns a `Sweep`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

type Changes = Mapping[str, Any]  # Each key is a dotted config key, such as sparsity.density.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """Describes an experiment that trains several variants of one config, its arms, with each of several seeds."""

    config: str  # This names the base config, as `--config` does.
    arms: Mapping[str, Changes]  # Each arm has a name and its changes. All are compared with the first.
    seeds: Sequence[int] = (0,)
    # These changes apply to every run, unless the command line overrides them.
    shared: Changes = dataclasses.field(default_factory=dict)
    # These are the changes for one run that is trained first, and from whose weights all the others start.
    # With a list of them, it is trained in phases, each from the weights of the last.
    trunk: Changes | Sequence[Changes] | None = None

    @property
    def trunk_phases(self) -> Sequence[Changes]:
        if self.trunk is None:
            return []
        return [self.trunk] if isinstance(self.trunk, Mapping) else self.trunk
