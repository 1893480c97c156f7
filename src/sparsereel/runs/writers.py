"""Defines the base class of metric writers, and those for TensorBoard and for Weights & Biases."""

import abc
import dataclasses
import importlib.util
import io
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from pallas_kernels.shapes import Int
from sparsereel import extensions
from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError
from sparsereel.files import writing

_PREVIEW_SIDE, _PREVIEW_FRAMES = 320, 48  # at most, in TensorBoard, which takes a video only as a GIF


class SampleVideo(NamedTuple):
    """Holds one validation video."""

    file: Path
    frames: Int[np.ndarray, "T Y X 3"]
    fps: float
    prompt: str


class MetricWriter(abc.ABC):
    """Sends a run's metrics somewhere besides metrics.jsonl. Its arguments come from `logging.options`.

    With several processes, only the first calls it.
    """

    def open(self, workdir: Path, run_id: str, config: dict[str, Any], first_step: int) -> None:  # noqa: B027
        """Prepares for the steps from `first_step` on. A resumed run has the same `run_id`, and may repeat steps."""

    @abc.abstractmethod
    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Takes one logged step. A figure that each layer has is named like `layer_density/03`."""

    def write_video(self, step: int, name: str, video: SampleVideo) -> None:  # noqa: B027
        """Takes one validation video. Those of the starting weights have step 0."""

    def flush(self) -> None:  # noqa: B027
        """Makes what has been written last. It is called every few seconds, and before each checkpoint."""

    def close(self) -> None:  # noqa: B027
        """Finishes, however the run ended."""


class TensorBoard(MetricWriter):
    """Writes event files into the run's `tensorboard` folder."""

    def open(self, workdir: Path, run_id: str, config: dict[str, Any], first_step: int) -> None:
        self._folder = workdir / "tensorboard"
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            # SummaryWriter writes on a thread, which a full disk kills, and then waits for that thread for ever.
            self._events = EventsWriter(str(self._folder.absolute() / "events"), f".{time.time_ns()}")
        self._add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))  # it drops any later steps

    def write(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def write_video(self, step: int, name: str, video: SampleVideo) -> None:
        skip = math.ceil(len(video.frames) / _PREVIEW_FRAMES)
        pictures = [Image.fromarray(frame) for frame in video.frames[::skip]]
        for picture in pictures:
            picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        # A palette for each frame would keep training waiting for seconds.
        palette = Image.fromarray(np.concatenate([np.asarray(picture)[::5, ::5] for picture in pictures])).quantize()
        first, *others = (picture.quantize(palette=palette) for picture in pictures)
        first.save(
            gif := io.BytesIO(), "GIF", append_images=others, save_all=True, duration=1000 * skip / video.fps, loop=0
        )
        image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
        self._add_event(step=step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def flush(self) -> None:
        with writing(self._folder):
            self._events.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._events.close()

    def _add_event(self, **fields: Any) -> None:
        with writing(self._folder):
            self._events.write_event(Event(wall_time=time.time(), **fields))


@dataclasses.dataclass
class WeightsAndBiases(MetricWriter):
    """Logs to Weights & Biases, with the run's config. A resumed run goes on in the same W&B run.

    The options are those of `wandb.init`. Any that is left out comes from W&B's own settings, such as WANDB_MODE.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    mode: str | None = None

    takes_options = True

    def __post_init__(self) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise InputError('it needs the wandb package. Install sparsereel\'s extra, as in pip install ".[wandb]"')

    def open(self, workdir: Path, run_id: str, config: dict[str, Any], first_step: int) -> None:
        import wandb

        given = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        self._run = wandb.init(id=run_id, resume="allow", dir=workdir, config=config, allow_val_change=True, **given)
        # W&B's own step cannot go back, and a run that was killed repeats the steps since its last checkpoint.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def write_video(self, step: int, name: str, video: SampleVideo) -> None:
        import wandb

        self._run.log({"step": step, name: wandb.Video(str(video.file), caption=video.prompt, format="mp4")})

    def close(self) -> None:
        self._run.finish()


WRITERS: dict[str, type] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def writers_of(config: RunConfig) -> list[MetricWriter]:
    return extensions.build("logging.writers", config.logging.writers, MetricWriter, WRITERS, config.logging)  # type: ignore[type-abstract]
