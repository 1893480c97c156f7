"""Takes prompts all the way to frames: it encodes them, loads the model, denoises and decodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.shapes import Float, Int
from sparsereel.conditions import Conditions
from sparsereel.config.pretrained import with_defaults_of
from sparsereel.config.run import RunConfig
from sparsereel.data.texts import Texts
from sparsereel.diffusion.sampler import denoise
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.interpreter import torch_python
from sparsereel.encoders.worker import Worker
from sparsereel.engine.network import Network, Parameters
from sparsereel.errors import InputError
from sparsereel.model.wan.lora_file import LoraSource
from sparsereel.parallel.processes import barrier, is_leader, leader_first
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import claim_memory, this_machine
from sparsereel.planning.resources import needs
from sparsereel.runs.datasets import check_encoders
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.denoising import generate, random_noise, velocity_of
from sparsereel.sampling.loading import for_pretrained, parameter_reader

type Frames = Int[np.ndarray, "T Y X 3"]


def sample(
    workdir: str | Path | None,
    prompt: str,
    *,
    seed: int | None = None,
    config: RunConfig | None = None,
    step: int | None = None,
    loras: Sequence[tuple[str | Path, float]] = (),
) -> Frames:
    """Returns uint8 frames from a run's newest checkpoint or, with no `workdir`, from `model.pretrained`.

    For a run, `config` may change the sampler, shift, size, attention, mesh or offload.
    `seed` chooses the noise, and is the config's by default. `step` chooses another of the run's checkpoints. Each of
    `loras` is a LoRA file and its strength.
    """
    if config is None:
        if workdir is None:
            raise InputError("sampling needs a work directory, or a config with model.pretrained")
        config = Workdir(workdir).read_config_for_inference()
    if workdir is None:
        config = for_pretrained(config)
    else:
        trained = Workdir(workdir).read_config()
        config = with_defaults_of(trained, config)
    prompts, videos = [(prompt, config if seed is None else config.changed({"seed": seed}))], dict[int, Frames]()
    sample_videos(workdir, prompts, videos.__setitem__, decodes=True, step=step, loras=[LoraSource(*x) for x in loras])
    return videos[0]


def sample_videos(
    workdir: str | Path | None,
    prompts: Sequence[tuple[str, RunConfig]],
    save: Callable[[int, Frames], object],
    given: Collection[str] = (),
    *,
    decodes: bool,
    step: int | None = None,
    loras: Sequence[LoraSource] = (),
) -> None:
    """Samples each prompt and, in a process that `decodes`, calls `save` with its number and its frames.

    The configs may differ in size, seed and sampler. `given` has the keys that were set by name, and so must have an
    effect. A thread talks to torch, which starts while the weights load, and decodes while the next video denoises.
    """
    config = prompts[0][1]
    with ThreadPoolExecutor(1) as thread, Worker() as worker, contextlib.ExitStack() as leaving:
        leaving.callback(thread.shutdown, wait=False, cancel_futures=True)  # so that nothing starts torch again
        if decodes and config.model.takes_latents:
            worker.start()
        networks = [Network(own, training=False) for _, own in prompts]
        read = parameter_reader(workdir, networks[0], given, step, loras)
        check_encoders(config)
        vae = vae_of(config)  # so that it fails now, and not after the sampling
        texts = Texts(config.model.text_length, config.model.vocabulary)
        wanted = [text for prompt, own in prompts for text in (prompt, own.sampler.negative_prompt)]
        encode = functools.partial(texts.add, wanted, config.encoded_data.text_encoder)
        if vae and decodes and _has_room_beside_text_encoder(networks[0]):
            encoding = thread.submit(encode, worker=worker)
        else:
            with leader_first():
                encode(worker=worker if vae and decodes else None)
            encoding = None
        if vae and decodes:
            loading = thread.submit(worker.load, vae)  # in the text encoder's place
            if encoding is None:
                loading.result()
        parameters = _load(networks[0], read, encoding)

        def finish(number: int, video: np.ndarray) -> None:
            save(number, to_frames(video, vae, worker))

        saving: Future[None] | None = None
        for number, ((prompt, own), network) in enumerate(zip(prompts, networks, strict=True)):
            if saving and (own.grid, own.sampler) != (prompts[number - 1][1].grid, prompts[number - 1][1].sampler):
                saving.result()  # JAX may need more of the GPU than it has held so far
            try:
                with explaining_exhaustion(network.config, network.mesh, training=False):
                    fitted = parameters if own.grid == config.grid else network.resized(parameters)
                    noise = random_noise(network, own.seed)
                    video = generate(network, fitted, texts, prompt, noise, progress=is_leader())
            finally:
                if saving:
                    saving.result()  # a finished video is kept, whatever happens to the next
            saving = thread.submit(finish, number, video) if decodes else None
            barrier()
        if saving:
            saving.result()
    barrier()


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
    if vae:
        return worker.decode_video(vae, video)
    return np.rint((np.clip(video, -1, 1) + 1) * 127.5).astype(np.uint8)


def _has_room_beside_text_encoder(network: Network) -> bool:
    """Returns whether the model can load while the text encoder runs, with half of the memory to spare."""
    config = network.config
    if jax.process_count() > 1 or config.model.vocabulary or not config.encoded_data.text_encoder:
        return False
    machine = this_machine(config, network.mesh)
    encoder = sum(file.stat().st_size for file in TextEncoder(config.encoded_data.text_encoder).fetched().files)
    return needs(config, training=False).device + encoder < (machine.device_bytes or machine.host_bytes) / 2


def _load(network: Network, read: Callable[[], Parameters], encoding: Future[None] | None) -> Parameters:
    """Loads the weights, and waits for any `encoding` of the texts. On a GPU it compiles the model in that wait."""
    config, model = network.config, network.config.model
    claim_memory(config, network.mesh, training=False)
    with explaining_exhaustion(config, network.mesh, training=False):
        parameters = read()
        if encoding and not encoding.done() and config.mesh.size == 1 and jax.default_backend() == "gpu":
            blank = Conditions.of_text(np.zeros((1, model.text_length, model.text_dim), np.float32))
            one_step = dataclasses.replace(config.sampler.in_effect(), steps=1, levels=(), dense_steps=0)
            denoise(velocity_of(network, parameters), random_noise(network, 0), blank, blank, one_step, 1)
    if encoding:
        encoding.result()
    barrier()  # reading the weights can take one process far longer than a first collective would wait
    return parameters
