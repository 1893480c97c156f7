"""Runs the encoders for `Worker`. A message either way is a line of JSON, and then the bytes of any array."""

import gc
import inspect
import json
import logging
import os
import signal
import sys
from typing import Any

# Libraries print, so the replies take standard output for themselves. Ctrl-C is for the parent to handle.
REPLIES = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends quietly if the parent is killed

import diffusers  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from diffusers.pipelines.wan.pipeline_wan import prompt_clean  # noqa: E402
from PIL import Image  # noqa: E402

MOST_TOKENS = 512
FRAMES_AT_ONCE = 16
OUT_OF_MEMORY_SIGNS = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "STATUS_NOT_INITIALIZED")


class Vae:
    def __init__(self, device: str, folder: str) -> None:
        self.model = diffusers.AutoencoderKLWan.from_pretrained(folder, use_safetensors=True).float().to(device)
        self.mean, self.std = (torch.tensor(self.model.config[f"latents_{n}"], device=device) for n in ("mean", "std"))

    def encode_video(self, frames: np.ndarray) -> torch.Tensor:
        return self.encode(self.pixels(frames))

    def encode_given_frames(self, images: np.ndarray, frames: int) -> torch.Tensor:
        video = torch.zeros(frames, *images.shape[1:], device=self.mean.device)  # this grey lies between two bytes
        video[[0, -1][: len(images)]] = self.pixels(images)
        return self.encode(video)

    def pixels(self, frames: np.ndarray) -> torch.Tensor:
        return torch.tensor(frames, device=self.mean.device).float() / 127.5 - 1

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        latents = self.model.encode(pixels.movedim(-1, 0)[None]).latent_dist.mode()
        return (latents[0].movedim(0, -1) - self.mean) / self.std

    def decode_video(self, latents: np.ndarray) -> torch.Tensor:
        scaled = torch.tensor(latents, device=self.mean.device) * self.std + self.mean
        pixels = self.model.decode(scaled.movedim(-1, 0)[None]).sample[0].movedim(0, -1)
        if pixels.isnan().any():
            raise ValueError("the decoded frames are not finite")
        return ((pixels.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)

    def decode_in_tiles(self, latents: np.ndarray) -> torch.Tensor:
        self.model.enable_tiling()
        try:
            return self.decode_video(latents)
        finally:
            self.model.disable_tiling()


class TextEncoder:
    def __init__(self, device: str, folder: str, tokenizer: str, class_name: str) -> None:
        dtype = torch.float32 if device == "cpu" else torch.bfloat16  # Wan runs it in bfloat16, which CPUs lack
        self.model = load_whole(getattr(transformers, class_name), folder, dtype).to(device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)

    def encode_text(self, text: str) -> torch.Tensor:
        tokens = self.tokenizer(prompt_clean(text), max_length=MOST_TOKENS, truncation=True, return_tensors="pt")
        if tokens.input_ids.shape[1] == MOST_TOKENS:
            log(logging.WARNING, f"only the first {MOST_TOKENS} tokens count in {text!r:.60}")
        return self.model(tokens.input_ids.to(self.model.device)).last_hidden_state[0].float()


class ImageEncoder:
    def __init__(self, device: str, folder: str, processor: str) -> None:
        self.model = load_whole(transformers.CLIPVisionModel, folder, torch.float32).to(device)
        self.processor = transformers.CLIPImageProcessor.from_pretrained(processor)

    def encode_images(self, images: np.ndarray) -> torch.Tensor:
        inputs = self.processor(images=list(map(Image.fromarray, images)), return_tensors="pt").to(self.model.device)
        return self.model(**inputs, output_hidden_states=True).hidden_states[-2].flatten(0, 1)  # as Wan was trained


class FeatureModel:
    def __init__(self, device: str, folder: str, mean: list[float], std: list[float], frames: int, side: int) -> None:
        kind = transformers.MODEL_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
        # ViT's pooler is a layer for a classifier, which most checkpoints never trained.
        model = load_whole(kind, folder, torch.float32, **if_taken(kind.__init__, add_pooling_layer=False))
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


def load_whole(kind: Any, folder: str, dtype: torch.dtype, **options: bool) -> Any:
    model, report = kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **options)
    if report["missing_keys"]:  # they would be drawn at random
        raise ValueError(f"it lacks {min(report['missing_keys'])}")
    return model


class Server:
    def __init__(self, keeps_models: bool) -> None:
        self.keeps_models = keeps_models
        self.kept: dict[tuple[str, str], Any] = {}  # by description and device
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.loaded: Any = None
        self.description: Any = None

    def answer(self, request: dict[str, Any], array: np.ndarray) -> np.ndarray:
        """Runs the request on the GPU: whole if it fits, and else in tiles. The CPU is the last resort."""
        if request["model"] != self.description:  # the VAE may fit where the text encoder did not
            self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if request["task"] == "has_gpu":
            return np.array([self.device == "cuda"])
        if self.device == "cuda":
            result = self.run_if_it_fits(request, array)
            if result is None and request["task"] == "decode_video":
                log(logging.INFO, "the GPU is short of memory, so the video is decoded in overlapping tiles")
                result = self.run_if_it_fits(request | {"task": "decode_in_tiles"}, array)
            if result is not None:
                return result
            log(logging.WARNING, "the GPU has no room left for torch, which goes on slowly on the CPU")
            self.device, self.description = "cpu", None
        return self.run(request, array)

    def run_if_it_fits(self, request: dict[str, Any], array: np.ndarray) -> "np.ndarray | None":
        result = None
        try:
            result = self.run(request, array)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS):
                raise
        if isinstance(self.loaded, Vae):
            self.loaded.model.clear_cache()  # a failed pass leaves its frames there
        torch.cuda.empty_cache()  # JAX may need the room before the next request
        return result

    def run(self, request: dict[str, Any], array: np.ndarray) -> np.ndarray:
        if request["model"] != self.description:
            self.load(request)
        if request["task"] == "load":
            return np.zeros(0, np.uint8)
        arguments = [request.get("text", array), *([request["frames"]] if "frames" in request else [])]
        with torch.inference_mode():
            result = getattr(self.loaded, request["task"])(*arguments)
        if not result.isfinite().all():
            raise ValueError("its output is not finite")
        return result.cpu().numpy()

    def load(self, request: dict[str, Any]) -> None:
        """Puts the request's model on the device, in the place of the last one."""
        for kept in self.kept.values():
            kept.model.to("cpu")
        self.loaded = self.description = None
        gc.collect()
        torch.cuda.empty_cache()
        key = json.dumps(request["model"]), self.device
        if key in self.kept:
            self.loaded = self.kept[key]
            self.loaded.model.to(self.device)
        else:
            log(logging.INFO, f"loading {request['model']['folder']} with torch, on {self.device}")
            kinds: dict[str, Any] = {
                "encode_text": TextEncoder,
                "encode_images": ImageEncoder,
                "features": FeatureModel,
            }
            self.loaded = kinds.get(request["task"], Vae)(self.device, **request["model"])
        if self.keeps_models:
            self.kept[key] = self.loaded
        self.description = request["model"]


def send(message: dict[str, Any], payload: bytes = b"") -> None:
    REPLIES.write(json.dumps(message).encode() + b"\n" + payload)
    REPLIES.flush()


def log(level: int, text: str) -> None:
    send({"log": text, "level": level})


def main() -> None:
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()  # it would list a T5's decoder as unused
    server = Server(keeps_models="--keep" in sys.argv)
    while line := sys.stdin.buffer.readline():
        request = json.loads(line)
        array = np.empty(request["shape"], request["dtype"])
        sys.stdin.buffer.readinto(array)  # type: ignore[union-attr]
        try:
            result = server.answer(request, array)
        except Exception as error:
            send({"error": f"{type(error).__name__}: {error}"})
        else:
            send({"shape": result.shape, "dtype": result.dtype.name}, result.tobytes())


if __name__ == "__main__":
    main()
