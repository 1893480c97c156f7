"""Talks to the process in which a feature model runs under torch."""

import contextlib
import json
import subprocess

import numpy as np

from pallas_kernels.shapes import Float, Int
from sparsereel.encoders.folders import FeatureModel
from sparsereel.errors import InputError
from sparsereel.torch_scripts import script_command


class FeatureProcess:
    """Runs a feature model in a child process, which starts at the first call."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def features(self, model: FeatureModel, frames: Int[np.ndarray, "T Y X 3"]) -> Float[np.ndarray, "rows W"]:
        """Returns an image model's features of each frame, or a video model's one row for them all."""
        if self._process is None:
            settings = {name: getattr(model, name) for name in ("mean", "std", "frames", "side")}
            command = [*script_command("features"), json.dumps(settings | {"folder": str(model.folder)})]
            # A group of its own keeps Ctrl-C from it.
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps(frames.shape).encode() + b"\n" + frames.tobytes())
            requests.flush()
        reply = json.loads(replies.readline() or "null")
        if isinstance(reply, str):
            raise InputError(f"{model.folder} failed under torch: {reply}")
        if reply and replies.readinto(result := np.empty(reply, np.float32)) == result.nbytes:  # type: ignore[attr-defined]
            return result
        status = self._process.wait()
        cause = ", as when the system runs out of memory" if status == -9 else ""
        raise InputError(f"the process that runs {model.folder} ended with status {status}{cause}")

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()
