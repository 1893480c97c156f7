"""Saves a benchmark's figures with the machine that gave them."""

from pathlib import Path
from typing import Any

import jax
from absl import flags

from sparsereel.files import write_json


def define_out(options: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "", "A JSON file for the figures.", options)


def finish(options: flags.FlagValues, figures: dict[str, Any]) -> None:
    device = jax.local_devices()[0].device_kind
    print(f"measured on {device} with jax {jax.__version__}")
    if options.out:
        write_json(Path(options.out).expanduser(), {"device": device, "jax": jax.__version__, **figures})
