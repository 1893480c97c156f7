"""Computes videos' features for `evaluate`.

`python features.py SETTINGS` takes the arguments of `FeatureModel` as JSON. It answers each video on its input with
its features, or with an error. Either way, a message is a line of JSON, and then the bytes of any array.
"""

import inspect
import json
import os
import signal
import sys
from typing import Any

# Libraries print, so the replies take standard output for themselves. Ctrl-C is for the parent to handle.
REPLIES = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends quietly if the parent is killed

import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

FRAMES_AT_ONCE = 16


class FeatureModel:
    def __init__(self, folder: str, mean: list[float], std: list[float], frames: int, side: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        kind = transformers.MODEL_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
        # ViT's pooler is a layer for a classifier, which most checkpoints never trained.
        options = if_taken(kind.__init__, add_pooling_layer=False) | {"use_safetensors": True}
        model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
        if report["missing_keys"]:  # they would be drawn at random
            raise ValueError(f"it lacks {min(report['missing_keys'])}")
        self.model, self.frames, self.side = getattr(model, "vision_model", model).to(device), frames, side
        self.mean, self.std = (torch.tensor(values, device=device)[:, None, None] for values in (mean, std))

    def features(self, frames: np.ndarray) -> torch.Tensor:
        if self.frames:
            pixels = self.scaled(frames[np.linspace(0, len(frames) - 1, self.frames).round().astype(int)], True)
            top, left = ((size - self.side) // 2 for size in pixels.shape[2:])
            return self.model(pixels[None, :, :, top : top + self.side, left : left + self.side])[0].mean(1)
        options, rows = if_taken(self.model.forward, interpolate_pos_encoding=True), []
        for start in range(0, len(frames), FRAMES_AT_ONCE):
            output = self.model(self.scaled(frames[start : start + FRAMES_AT_ONCE], False), **options)  # as in VBench
            pooled = getattr(output, "pooler_output", None)
            rows.append(output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1))
        return torch.cat(rows)

    def scaled(self, frames: np.ndarray, antialias: bool) -> torch.Tensor:
        pixels = torch.tensor(frames, device=self.mean.device).movedim(-1, 1) / 255
        size = [self.side * own // min(frames.shape[1:3]) for own in frames.shape[1:3]]
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=antialias)
        return (pixels - self.mean) / self.std


def if_taken(function: Any, **options: bool) -> dict[str, bool]:
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


@torch.inference_mode()
def answer(model: FeatureModel) -> None:
    while line := sys.stdin.buffer.readline():
        frames = np.empty(json.loads(line), np.uint8)
        sys.stdin.buffer.readinto(frames)  # type: ignore[union-attr]
        features = model.features(frames).cpu().numpy()
        if not np.isfinite(features).all():
            raise ValueError("its output is not finite")
        send(features.shape, features.tobytes())


def send(message: Any, payload: bytes = b"") -> None:
    REPLIES.write(json.dumps(message).encode() + b"\n" + payload)
    REPLIES.flush()


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()  # it would list the weights that are not used
    try:
        answer(FeatureModel(**json.loads(sys.argv[1])))
    except Exception as error:
        send(f"{type(error).__name__}: {error}")
