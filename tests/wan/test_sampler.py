"""One `Sampler` serves the command and Python: what a call may set, several saves, and starting from a clip."""

import shutil
import threading

import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from sparsereel.data import read_clip
from sparsereel.data.video.reader import survey
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError, OutOfMemoryError
from sparsereel.experiments import cli
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling import sampler as sampling
from sparsereel.sampling.requests import Request
from sparsereel.training import Sampler, sample, train
from tests.training.setups import flags
from tests.wan.setups import SETTINGS, encoded, wan_config, write_moving_clip

SIZE = {"frames": 9, "height": 144, "width": 224, "fps": 16}
SAMPLED = {
    key: SETTINGS[key]
    for key in ("data__frames", "data__height", "data__width", "model__text_length", "model__dtype", "sampler__steps")
}


@pytest.fixture(scope="module")
def run(root):
    train(wan_config(root, validation__sample_every=4, validation__prompts=("a kite",)), root / "run")
    return root / "run"


def each(sampler, prompts, save):
    sampler.sample_all([Request(prompt, sampler.config) for prompt in prompts], save)


def test_a_call_gives_what_a_config_with_its_settings_does_and_compiles_only_for_a_new_size(run):
    sampler, config, compiled = Sampler(run), Workdir(run).read_config(), []
    choices = [
        ({"steps": 3}, {"sampler.steps": 3}),
        ({"negative_prompt": "blurry"}, {"sampler.negative_prompt": "blurry"}),
        ({"guidance": 9, "seed": 4}, {"sampler.guidance": 9, "seed": 4}),
        ({"attention": 0.3}, {"sparsity.density": 0.3}),
        ({"size": (5, 32, 48)}, {"data.frames": 5, "data.height": 32, "data.width": 48}),
    ]
    plain, _ = sampler("a kite"), sampler("a fox", steps=3)

    def listen(event, *_, **__):
        compiled.extend([event] * ("jaxpr_to_mlir" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for arguments, changes in choices:
            compiled.clear()
            video = sampler("a kite", **arguments)
            assert bool(compiled) == ("size" in arguments), arguments
            assert not np.array_equal(video, plain)
            np.testing.assert_array_equal(video, sample(run, "a kite", config=config.changed(changes)))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    np.testing.assert_array_equal(sampler("a kite"), plain)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guidance": 1, "negative_prompt": "blurry"}, "sampler.guidance is 1"),
        ({"size": (32, 48)}, "size must be"),
        ({"size": (8, 32, 48)}, "data.frames=8 does not divide"),
        ({"attention": "sparse"}, "must be dense, learned or a density"),
        ({"strength": 0.5}, "none was given"),
        ({"video": "nowhere.mp4"}, "there is no video at"),
        ({"video": "nowhere.mp4", "strength": 2}, "must lie in"),
    ],
)
def test_a_call_that_cannot_be_had_is_refused(run, arguments, message):
    with pytest.raises(InputError, match=message):
        Sampler(run)("a kite", **arguments)


@pytest.mark.parametrize("solver", ["unipc", "euler"])
def test_a_clip_survives_as_far_as_the_strength_is_low(root, run, solver):
    sampler, clip = (
        Sampler(run, config=wan_config(root, sampler__solver=solver, sampler__steps=20)),
        root / "clips" / "fox.mp4",
    )
    own = Encoders().decode_video(None, encoded(read_clip(clip, **SIZE)), "float32").astype(int)
    near, halfway, anew = (sampler("a kite", video=clip, strength=strength) for strength in (0.05, 0.3, 1))
    assert abs(near - own).mean() < abs(halfway - own).mean() / 2 < abs(anew - own).mean() / 2
    assert abs(anew - sampler("a kite").astype(int)).max() <= 1


def test_a_short_clip_gives_a_short_video_unless_a_length_is_asked_for(run, tmp_path):
    write_moving_clip(clip := tmp_path / "short.mp4", 7, 48, 72)
    command = ["sample", f"--workdir={run}", "--prompt=a kite", f"--video={clip}", f"--out={tmp_path}/a.mp4"]
    cli.main(command)
    assert survey(tmp_path / "a.mp4", 16).frames == 5
    with pytest.raises(SystemExit, match="9 are needed"):
        cli.main([*command, "--config.data.frames=9"])


def test_several_saves_are_sampled_and_shown_side_by_side(run, tmp_path):
    command = ["sample", f"--workdir={run}", "--prompt=a kite"]
    cli.main([*command, "--step=4,2", f"--out={tmp_path}/a.mp4"])
    cli.main([*command, "--step=2", f"--out={tmp_path}/b.mp4"])
    last, early, alone = (read_clip(tmp_path / f"{name}.mp4", **SIZE) for name in ("a_step_4", "a_step_2", "b"))
    both = read_clip(tmp_path / "a.mp4", **SIZE | {"height": 158, "width": 448}).astype(int)
    in_order, swapped = (abs(both[:, 14:] - np.dstack(pair)).mean() for pair in ([last, early], [early, last]))
    assert (early == alone).all() and in_order < 0.8 * swapped
    assert both[:, :14].max() > 200 and abs(both[:, :14, :224] - both[:, :14, 224:]).max() > 100
    for steps, message in (("4,x", "must list steps"), ("4,99", "99")):
        with pytest.raises(SystemExit, match=message):
            cli.main([*command, f"--step={steps}", f"--out={tmp_path}/c.mp4"])
    assert not list(tmp_path.glob("c*"))


def test_validation_videos_start_at_step_0_and_reach_tensorboard(root, run):
    pretrained = ["--config=wan_lora", *flags(model__pretrained=root / "pipeline", **SAMPLED)]
    cli.main(["sample", *pretrained, "--prompt=a kite", f"--out={root}/before.mp4"])
    before, last = read_clip(root / "before.mp4", **SIZE).astype(int), read_clip(Workdir(run).sample_file(4, 0), **SIZE)
    assert abs(read_clip(Workdir(run).sample_file(0, 0), **SIZE) - before).mean() < abs(last - before).mean() / 2
    records, steps = next((run / "tensorboard").iterdir()).read_bytes(), []
    while records:
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        steps += [event.step for value in event.summary.value if value.image.encoded_image_string.startswith(b"GIF")]
    assert steps == [0, 4]


def test_a_video_is_saved_while_the_next_denoises(run, monkeypatch):
    began, generate, overlapped = threading.Semaphore(0), sampling.generate, []
    monkeypatch.setattr(sampling, "generate", lambda *own, **more: began.release() or generate(*own, **more))
    each(
        Sampler(run),
        ["first", "second"],
        lambda number, _: overlapped.append(number or (began.acquire() and began.acquire(timeout=60))),
    )
    assert overlapped == [True, 1]


def test_a_finished_video_is_kept_if_the_next_fails_and_a_failed_save_is_raised(run, monkeypatch):
    saved, generate, calls = [], sampling.generate, iter([True, False, True])

    def failing(*arguments, **options):
        if not next(calls):
            raise MemoryError
        return generate(*arguments, **options)

    def full_disk(number, frames):
        raise OSError("no space")

    monkeypatch.setattr(sampling, "generate", failing)
    with pytest.raises(OutOfMemoryError):
        each(Sampler(run), ["first", "second"], lambda number, frames: saved.append(number))
    assert saved == [0]
    with pytest.raises(OSError, match="no space"):
        each(Sampler(run), ["first"], full_disk)


def test_a_video_too_large_to_decode_and_a_missing_tokenizer_are_found_before_any_denoising(
    root, run, tmp_path, monkeypatch
):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(sampling, "generate", lambda *_, **__: pytest.fail("it denoised"))
    monkeypatch.setattr(Encoders, "try_decoding", exhausted)
    with pytest.raises(OutOfMemoryError, match="The plan expected"):
        sample(run, "a kite")
    shutil.rmtree(shutil.copytree(root / "pipeline", tmp_path / "pipeline") / "tokenizer")
    with pytest.raises(InputError, match="has no tokenizer"):
        sample(None, "a kite", config=wan_config(tmp_path, attention__kind="dense"))
