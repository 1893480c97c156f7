"""sparsereel sample --workdir=DIR --prompt=TEXT --out=FILE.mp4

Makes a video from a run's newest checkpoint.
--config.sampler.steps=N, --config.sampler.guidance=G, --config.mesh.context=N and --config.offload.mode=M override
the run's.
"""

import dataclasses
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from sparsereel.data.video_writer import check_video_path, write_video
from sparsereel.experiments import command_line
from sparsereel.launch.environment import size_pinned_pool
from sparsereel.parallel import MeshConfig
from sparsereel.parallel.processes import is_leader
from sparsereel.training import RunConfig, sample
from sparsereel.training.resources import needs
from sparsereel.training.workdir import Workdir


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "A training run's folder.", options)
    flags.DEFINE_string("prompt", None, "What the video should show.", options)
    flags.DEFINE_string("out", None, "The video file to write.", options)
    flags.DEFINE_integer("seed", None, "Chooses the noise. By default it is the run's seed.", flag_values=options)
    overrides = command_line.parse(options, arguments, __doc__, optional=["seed"])
    out = Path(options.out).expanduser()
    check_video_path(out)
    run = Workdir(options.workdir)
    # The pool is sized as for one device, since counting the devices starts JAX.
    alone = _overridden(dataclasses.replace(run.read_config(), mesh=MeshConfig()), overrides)
    size_pinned_pool(needs(alone, training=False).pool)
    config = _overridden(run.read_config_for_inference(), overrides)
    frames = sample(options.workdir, options.prompt, seed=options.seed, config=config)
    if is_leader():
        write_video(out, frames, fps=config.data.fps)
        print(f"wrote {out}")


def _overridden(config: RunConfig, overrides: list[str]) -> RunConfig:
    return command_line.override(ConfigDict(dataclasses.asdict(config)), overrides)
