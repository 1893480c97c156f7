import json
from pathlib import Path

import pytest

from sparsereel.data.captions.prompts import Prompt, read_prompts
from sparsereel.errors import InputError
from tests import FIXTURES
from tests.data.footage import write_files

SIZE = {"height": 480, "width": 832, "num_frames": 49, "num_inference_steps": 30, "frame_rate": 23.976}
ROWS = [
    {"caption": "A dog, running", **SIZE, "seed": 0, "negative_prompt": "blur", "image_path": None},
    {"caption": "007", "height": None, "video_path": ""},
]
CSV = (
    "Caption;Height;Width;num_frames;num_inference_steps;frame_rate;seed;Negative prompt;image_path\r\n"
    "A dog, running;480.0;832;49;30;2.3976E+01;0;blur;\r\n007;;;;;;;;\r\n"
)


def read(folder, name, content):
    return read_prompts(write_files(folder, {name: content}) / name)


def test_a_text_file_has_one_prompt_a_line(tmp_path):
    prompts = read(tmp_path, "a.TXT", 'A café,\u2028"open" \r\n\r\n007\r\n'.encode("utf-16"))
    assert prompts == [Prompt('A café,\u2028"open"', {}), Prompt("007", {})]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"data": ROWS}, indent=2)),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
    ],
    ids=["csv", "json", "wrapped", "jsonl"],
)
def test_a_table_gives_settings_by_config_key(tmp_path, caplog, name, content):
    first, second = read(tmp_path, name, content)
    whole = {"data.height": 480, "data.width": 832, "data.frames": 49, "sampler.steps": 30, "seed": 0}
    assert first == Prompt("A dog, running", whole | {"data.fps": 23.976, "sampler.negative_prompt": "blur"})
    assert all(type(first.settings[key]) is int for key in whole)
    assert second == Prompt("007", {}) and not caplog.text


def test_musubis_comments_give_no_video_and_its_options_are_settings(caplog):
    keys = "data.width", "data.height", "data.frames", "seed", "sampler.steps"
    assert read_prompts(FIXTURES / "prompts" / "musubi.txt") == [
        Prompt("A paper boat on a puddle.", dict(zip(keys, (48, 32, 5, 7, 2), strict=True))),
        Prompt("A brass key on slate.", dict(zip(keys, (32, 48, 1, 8, 2), strict=True))),
    ]
    assert not caplog.text


def test_musubis_sampler_settings_are_read_from_a_line_or_a_table(tmp_path, caplog):
    expected = [Prompt("A dog", {"sampler.negative_prompt": "blur, low-res", "sampler.guidance": 5, "flow.shift": 3.5})]
    row = {"prompt": "A dog", "negative_prompt": "blur, low-res", "cfg_scale": 5, "discrete_flow_shift": 3.5}
    assert read(tmp_path, "a.json", json.dumps([row])) == expected
    assert read(tmp_path, "a.txt", "#A cat\nA dog --n blur, low-res\t--L 5  --fs=3.5 --g 6") == expected
    assert "line 1 begins with #" in caplog.text and "does not use --g" in caplog.text


@pytest.mark.parametrize("text", ["A dog -- a big one -- runs", "A dog--a big one", "A dog --tall-- runs", "Car #7"])
def test_dashes_and_hashes_in_a_prompt_stay_text(tmp_path, text):
    assert read(tmp_path, "a.txt", f"{text}\n{text} --d 1") == [Prompt(text, {}), Prompt(text, {"seed": 1})]


def test_fastvideos_video_path_is_named_and_not_used(caplog):
    settings = {"data.height": 32, "data.width": 48, "data.frames": 5, "sampler.steps": 2}
    assert read_prompts(FIXTURES / "prompts" / "fastvideo.json") == [
        Prompt("A potter centres clay on a wheel.", settings),
        Prompt("Fog rolls over a ridge.", settings),
    ]
    assert "does not use video_path" in caplog.text


def test_vbenchs_entries_each_give_a_prompt(caplog):
    prompts = read_prompts(FIXTURES / "prompts" / "vbench.json")
    assert prompts == [Prompt("a kettle on a stove, held still", {}), Prompt("a green bicycle", {})]
    assert caplog.messages[0].endswith("does not use auxiliary_info, dimension")


def test_json_may_be_a_list_of_texts(tmp_path):
    assert read(tmp_path, "a.json", '["one", "two"]') == [Prompt("one", {}), Prompt("two", {})]


def test_a_title_that_looks_like_a_header_is_not_one(tmp_path):
    assert read(tmp_path, "a.csv", "Prompt,\n\nprompt,seed\nA dog,3") == [Prompt("A dog", {"seed": 3})]


def test_a_column_that_is_not_read_is_named(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "prompt,guidance_scale\nA dog,5") == [Prompt("A dog", {})]
    assert "does not use guidance_scale" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "# one\nA dog --w 32 --cn depth.mp4", "line 2 gives --cn, but no model here takes a control image"),
        ("a.txt", "A dog --ar 16:9", "line 1 has --ar, and the options are"),
        ("a.txt", "A dog --seed 5", "line 1 has --seed, and the options are"),
        ("a.txt", "A dog --w --h 32", "line 1 gives --w no value"),
        ("a.txt", "A dog --w 32 --w 48", "line 1 gives --w twice"),
        ("a.txt", "A dog --w 32 running", "line 1: width must be a whole number"),
        ("a.txt", "--w 32", "line 1 has no prompt"),
        ("a.txt", "# only a comment", "has no prompts"),
        ("a.csv", "caption,num_frames,frame_count\nx,5,9", "line 2 sets data.frames twice"),
        ("a.csv", "caption,height\n,480", "line 2 has no prompt"),
        ("a.csv", "caption\nA dog, running", "line 2 has 2 field"),
        ("a.csv", "caption,height\nx,1.024", "line 2: height must be a whole number"),
        ("a.csv", "caption,num_frames\nx,0", "line 2: num_frames must be a whole number of 1 or more"),
        ("a.csv", "caption;frame_rate\nx;23,976", "line 2: frame_rate must be a positive number"),
        ("a.json", '[{"caption": ["x", "y"]}]', "entry 1 has 2 values"),
        ("a.csv", "A dog\nA cat", "has no header"),
        ("a.txt", "\n \n", "has no prompts"),
        pytest.param("a.txt", "x\n" + "y" * 20_001, "line 2: prompt has 20,001 characters", id="too long"),
        ("a.yaml", "- A dog", "is not a prompt file"),
    ],
)
def test_a_bad_prompt_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name} {message}"):
        read(tmp_path, name, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt cannot be read: No such file"):
        read_prompts(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "caption,image_path,end_image_path\nx,,\ny,my first.png,/else/last.png"),
        ("a.txt", "x\ny --i my first.png --ei /else/last.png"),
    ],
)
def test_a_rows_images_are_found_from_the_files_own_folder(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    images = tmp_path / "my first.png", Path("/else/last.png")
    assert read_prompts(tmp_path / name) == [Prompt("x", {}), Prompt("y", {}, *images)]
