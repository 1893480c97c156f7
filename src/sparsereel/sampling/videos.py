"""Takes prompts all the way to frames: it encodes them, loads the model, denoises and decodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.shapes import Float, Int
from sparsereel.config.run import RunConfig
from sparsereel.data.config import GIVEN_FRAMES_BY_COUNT
from sparsereel.diffusion.sampler import denoise
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.interpreter import torch_python
from sparsereel.encoders.process import end_unused
from sparsereel.encoders.worker import Worker
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.model.blocks import in_patches
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.parallel.processes import barrier, is_leader, leader_first
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import this_machine
from sparsereel.planning.resources import needs
from sparsereel.runs.datasets import check_encoders
from sparsereel.sampling.denoising import generate, random_noise, velocity_of
from sparsereel.sampling.model import SampledModel
from sparsereel.sampling.requests import EncodedRequests, Request

type Frames = Int[np.ndarray, "T Y X 3"]


def sample_videos(
    workdir: str | Path | None,
    requests: Sequence[Request],
    save: Callable[[int, Frames], object],
    *,
    decodes: bool,
    step: int | None = None,
    loras: Sequence[LoraSource] = (),
) -> None:
    """Samples each request and, in a process that `decodes`, calls `save` with its number and its frames.

    The configs may differ in size, seed and sampler. A thread talks to torch, which starts while the weights load, and
    decodes while the next video denoises.
    """
    config = requests[0].config
    with ThreadPoolExecutor(1) as thread, Worker() as worker, contextlib.ExitStack() as leaving:
        leaving.callback(thread.shutdown, wait=False, cancel_futures=True)  # so that nothing starts torch again
        if decodes and config.model.takes_latents:
            worker.start()
        end_unused()
        model = SampledModel(workdir, config, step, loras, is_reused=len(requests) > 1)
        network, *_ = (model.first_network(request.config) for request in requests)
        check_encoders(config)
        vae = vae_of(config)  # so that it fails now, and not after the sampling
        encoded = EncodedRequests(config)
        if vae and decodes and _has_room_beside_text_encoder(network):
            encoding = thread.submit(encoded.add, requests, worker)
        else:
            with leader_first():
                encoded.add(requests, worker if vae and decodes else None)
            encoding = None
        if vae and decodes:
            loading = thread.submit(worker.load, vae)  # in the text encoder's place
            if encoding is None:
                loading.result()
        _load(model, requests[0], encoding)

        def finish(number: int, video: np.ndarray) -> None:
            save(number, to_frames(video, vae, worker))

        saving: Future[None] | None = None
        for number, request in enumerate(requests):
            own, last = request.config, requests[number - 1].config
            if saving and (own.grid, own.sampler) != (last.grid, last.sampler):
                saving.result()  # JAX may need more of the GPU than it has held so far
            try:
                video = denoised(model, request, encoded)
            finally:
                if saving:
                    saving.result()  # a finished video is kept, whatever happens to the next
            saving = thread.submit(finish, number, video) if decodes else None
            barrier()
        if saving:
            saving.result()
    barrier()


def denoised(model: SampledModel, request: Request, encoded: EncodedRequests) -> Float[np.ndarray, "t y x C"]:
    """Returns the latents of a request that has been encoded."""
    config, network = request.config, model.first_network(request.config)
    with explaining_exhaustion(network.config, network.mesh, training=False):
        load, noise = functools.partial(model.load, config), random_noise(network, config.seed)
        return generate(config, load, *encoded.conditions(request), noise, progress=is_leader())


def vae_of(config: RunConfig) -> Vae | None:
    """Returns the config's VAE, ready to decode, or None for a model of pixels."""
    if not config.model.takes_latents:
        return None
    source = config.encoded_data.vae
    if not source:
        raise InputError("data.vae is not set, so latents cannot be decoded")
    torch_python()
    return Vae(source).fetched()


def to_frames(video: Float[np.ndarray, "t y x C"], vae: Vae | None, worker: Worker) -> Frames:
    return worker.decode_video(vae, video) if vae else to_pixels(video)


def to_pixels(video: Float[np.ndarray, "T Y X 3"]) -> Frames:
    return np.rint((np.clip(video, -1, 1) + 1) * 127.5).astype(np.uint8)


def _has_room_beside_text_encoder(network: Network) -> bool:
    """Returns whether the model can load while the text encoder runs, with half of the memory to spare."""
    config = network.config
    if jax.process_count() > 1 or config.model.vocabulary or not config.encoded_data.text_encoder:
        return False
    machine = this_machine(config, network.mesh)
    encoder = sum(file.stat().st_size for file in TextEncoder(config.encoded_data.text_encoder).fetched().files)
    return needs(config, training=False).device + encoder < (machine.device_bytes or machine.host_bytes) / 2


def _load(model: SampledModel, request: Request, encoding: Future[None] | None) -> None:
    """Loads the first weights, and waits for any `encoding`. On a GPU it compiles the model in that wait."""
    config, network = request.config, model.first_network(request.config)
    with explaining_exhaustion(network.config, network.mesh, training=False):
        _, parameters = model.load(config, network.config.model.expert)
        if encoding and not encoding.done() and config.mesh.size == 1 and jax.default_backend() == "gpu":
            shapes = config.changed({"data.given_frames": GIVEN_FRAMES_BY_COUNT[len(request.images)]}).condition_shapes(
                1
            )
            blank = in_patches(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), config.model.patch)
            one_step = dataclasses.replace(config.sampler_in_effect, steps=1, levels=(), dense_steps=0)
            denoise(velocity_of(network, parameters), random_noise(network, 0), blank, blank, one_step, 1)
    if encoding:
        encoding.result()
    barrier()  # reading the weights can take one process far longer than a first collective would wait
