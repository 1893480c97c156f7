"""`sample` runs torch beside JAX: once, from the start, and while the next video denoises."""

import threading

import pytest

from sparsereel.encoders.worker import Worker
from sparsereel.sampling import model as sampled_model
from sparsereel.sampling import videos
from sparsereel.sampling.loading import for_pretrained
from sparsereel.sampling.requests import Request
from tests.wan.setups import wan_config


def sampled(root, prompts, save):
    config = for_pretrained(wan_config(root, attention__kind="dense", sampler__steps=1))
    videos.sample_videos(None, [Request(prompt, config) for prompt in prompts], save, decodes=True)


def test_one_worker_starts_before_the_model_and_does_all_the_work(root, monkeypatch):
    events, call, network = [], Worker._call, sampled_model.Network
    monkeypatch.setattr(Worker, "start", lambda worker: events.append(("start", worker)))
    monkeypatch.setattr(
        Worker, "_call", lambda worker, *own: events.append((own[0]["task"], worker)) or call(worker, *own)
    )
    monkeypatch.setattr(
        sampled_model, "Network", lambda *own, **more: events.append(("network", None)) or network(*own, **more)
    )
    sampled(root, ["a prompt that no other test has"], lambda number, frames: None)
    tasks = [task for task, _ in events]
    assert tasks[:3] == ["start", "network", "encode_text"] and tasks[-2:] == ["load", "decode_video"]
    assert len({worker for _, worker in events if worker}) == 1


def test_a_video_is_saved_while_the_next_denoises(root, monkeypatch):
    second_began, generate, overlapped = threading.Event(), videos.denoised, []

    def watched(model, request, encoded):
        if request.prompt == "second":
            second_began.set()
        return generate(model, request, encoded)

    monkeypatch.setattr(videos, "denoised", watched)
    sampled(root, ["first", "second"], lambda number, frames: overlapped.append((number, second_began.wait(60))))
    assert overlapped == [(0, True), (1, True)]


def test_a_finished_video_is_kept_if_the_next_fails_and_a_failed_save_is_raised(root, monkeypatch):
    saved, generate = [], videos.denoised

    def failing(model, request, encoded):
        if request.prompt == "second":
            raise MemoryError
        return generate(model, request, encoded)

    def full_disk(number, frames):
        raise OSError("no space")

    monkeypatch.setattr(videos, "denoised", failing)
    with pytest.raises(MemoryError):
        sampled(root, ["first", "second"], lambda number, frames: saved.append(number))
    assert saved == [0]
    with pytest.raises(OSError, match="no space"):
        sampled(root, ["first"], full_disk)


def test_with_little_memory_the_text_encoder_is_gone_before_the_weights_load(root, monkeypatch):
    events, call, load, machine = [], Worker._call, videos._load, videos.this_machine
    monkeypatch.setattr(videos, "this_machine", lambda *own: machine(*own)._replace(device_bytes=1))
    monkeypatch.setattr(Worker, "_call", lambda worker, *own: events.append(own[0]["task"]) or call(worker, *own))
    monkeypatch.setattr(videos, "_load", lambda *own: events.append("weights") or load(*own))
    sampled(root, ["another new prompt"], lambda number, frames: None)
    assert events[0] == "encode_text" and events[-3:] == ["load", "weights", "decode_video"]
