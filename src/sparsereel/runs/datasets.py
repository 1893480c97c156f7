"""Opens a run's clips, and checks them against the inputs that its model takes."""

import contextlib
import dataclasses
import math
from pathlib import Path

from sparsereel import hub
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Batch, Dataset
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared.index import Encoding, Prepared, is_prepared
from sparsereel.data.prepared.preparation import encoding_of, load_clips
from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.parallel.mesh import BY_SAMPLE


def open_dataset(config: RunConfig) -> Dataset:
    """Returns the config's dataset, after preparing it if it is a raw folder."""
    data, model = config.encoded_data, config.model
    first, *more = (_open_folder(config, dataclasses.replace(data, videos=folder)) for folder, _ in data.folders)
    for other, (folder, _) in zip(more, data.folders[1:], strict=True):
        if other.digests != first.digests:
            raise InputError(f"{folder} was prepared with other encoders than {data.videos}: prepare it again")
    pins = model.pins_first_frame and config.given_frames == "first"
    return Dataset(first, data, model.text_length, model.vocabulary, more, pins_first_frame=pins)


def with_steps(config: RunConfig, dataset: Dataset) -> RunConfig:
    """Returns the config with the `steps` that its `epochs` take on this dataset, after any warm-up."""
    steps = math.ceil(round(config.epochs * dataset.samples_in_epoch / config.data.batch_size, 6))
    return config.changed({"steps": config.schedule.warmup_steps + max(steps, 1)})


def _open_folder(config: RunConfig, data: DataConfig) -> Prepared:
    if not is_prepared(Path(data.videos).expanduser()):
        check_encoders(config)
        return load_clips(data)
    prepared = load_clips(data)
    _check_encoding(config, prepared.encoding, f"{data.videos} holds")
    for kind in (Vae, TextEncoder, ImageEncoder):
        source = getattr(data, kind.key)
        if _digest_if_here(kind, source) not in (None, prepared.digests.get(kind.key)):
            raise InputError(f"{data.videos} was prepared with another data.{kind.key} than {source}: prepare it again")
    return prepared


def open_commonest_size(config: RunConfig) -> tuple[RunConfig, Dataset]:
    """Returns the config and the dataset, both limited to the clip size that holds the most pixels.

    It serves analyses that look at a network of one size, and takes the clips of `data.videos` alone.
    """
    config = config.changed({"data.more_videos": ()})
    dataset = open_dataset(config)
    size = max(dataset.buckets, key=lambda size: math.prod(size) * len(dataset.buckets[size]))
    dataset.keep_only(size)
    return config.changed(size.settings), dataset


def load_batch(network: Network, dataset: Dataset, step: int, rows: range | None = None) -> Batch:
    """Returns a step's batch, or some `rows` of it, on the devices. Each process reads only its own devices' rows."""
    rows = rows or range(network.config.data.batch_size)
    own = rows[network.mesh.local_rows(len(rows), BY_SAMPLE)]
    batch = dataset.training_batch(network.config.seed, step, slice(own.start, own.stop))
    return network.mesh.from_local_rows(batch, len(rows), BY_SAMPLE)


def check_encoders(config: RunConfig) -> None:
    """Raises unless the config's encoders give the inputs that its model takes."""
    _check_encoding(config, encoding_of(config.encoded_data), "the config's encoders give")


def _digest_if_here(kind: type[Vae | TextEncoder | ImageEncoder], source: str) -> str | None:
    """Returns the encoder's digest, or None if its files are not on this machine.

    Prepared clips train without their encoders, so those are not downloaded for this check.
    """
    with contextlib.suppress(InputError):
        if place := hub.already_here(source):
            return kind(str(place)).digest
    return None


def _check_encoding(config: RunConfig, found: Encoding, lead: str) -> None:
    model, given_count = config.model, config.encoded_data.given_count
    if model.condition_channels and not given_count:
        raise InputError(f"the model takes model.condition_channels={model.condition_channels}, and {lead} none")
    text_dim = 0 if model.vocabulary else model.text_dim
    wanted = Encoding(model.channels, model.latent_stride, text_dim, given_count, model.image_dim)
    for describe, key in ((_describe_video, "data.vae"), (_describe_text, "data.text_encoder")):
        if describe(found) != describe(wanted):
            raise InputError(
                f"the model takes {describe(wanted)}, and {lead} {describe(found)}. "
                f"model.pretrained brings a Wan checkpoint's own encoders, and {key} names another"
            )
    if found != wanted:
        raise InputError(
            f"the model takes {_describe_images(wanted)}, and {lead} {_describe_images(found)}: "
            "prepare the clips with this model's config"
        )


def _describe_video(encoding: Encoding) -> str:
    pixels = Encoding()
    if (encoding.channels, encoding.stride) == (pixels.channels, pixels.stride):
        return "pixels"
    return f"latents of {encoding.channels} channels at stride {encoding.stride}"


def _describe_text(encoding: Encoding) -> str:
    return f"encoded text of width {encoding.text_dim}" if encoding.text_dim else "words"


def _describe_images(encoding: Encoding) -> str:
    frames = ("no given frames", "a given first frame", "given first and last frames")[encoding.given_count]
    return frames + (f" with image tokens of width {encoding.image_dim}" if encoding.image_dim else "")
