"""The packaged configs. A config is a Python file whose `get_config()` changes the defaults or another config."""

import dataclasses
from pathlib import Path

from ml_collections import ConfigDict

from sparsereel.training import RunConfig

BUNDLED_CLIPS = str(Path(__file__).parent.with_name("clips"))


def default_config() -> ConfigDict:
    """Every key at its default. It is locked, so setting a misspelt key is an error."""
    return ConfigDict(dataclasses.asdict(RunConfig())).lock()
