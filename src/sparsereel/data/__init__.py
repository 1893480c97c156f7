"""From a folder of captioned clips to batches, and from frames to a video file."""

from sparsereel.data.config import DataConfig
from sparsereel.data.preparation import prepare
from sparsereel.data.video_reader import read_clip
from sparsereel.data.video_writer import write_video

__all__ = ["DataConfig", "prepare", "read_clip", "write_video"]
