"""Two real processes, of which one is late or has a colder compilation cache."""

import json

import pytest

from tests.launch.test_processes import as_two_processes
from tests.training.setups import flags
from tests.wan.setups import WAN


def outputs(program, *arguments):
    both = as_two_processes(program, *map(str, arguments))
    try:
        printed = [process.communicate(timeout=240)[0] for process in both]
    finally:
        for process in both:
            process.kill()
    assert [process.returncode for process in both] == [0, 0]
    return [json.loads(text.splitlines()[-1]) for text in printed]


CACHE_HITS = """
import json, pathlib, sys, jax, numpy as np
from sparsereel.launch import joining
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
joining.join(member := joining.membership())
from sparsereel.parallel import processes
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))

def loads_its_program():
    jax.clear_caches()
    events.clear()
    assert processes.largest_of_all(member.rank) == 1
    return "/jax/compilation_cache/cache_hits" in events

loaded = [loads_its_program(), loads_its_program()]
own = list(pathlib.Path(jax.config.jax_compilation_cache_dir).iterdir())
for entry in own if member.rank else []:
    entry.unlink()
loaded += [loads_its_program(), loads_its_program()]
for entry in [] if member.rank else own:
    entry.write_bytes(entry.read_bytes()[:20])
print(json.dumps([*loaded, loads_its_program()]))
"""


def test_a_program_is_loaded_by_every_process_or_by_none(tmp_path):
    cold, warm, one_lacks_it, warm_again, one_is_damaged = False, True, False, True, False
    assert outputs(CACHE_HITS, tmp_path) == [[cold, warm, one_lacks_it, warm_again, one_is_damaged]] * 2


SLOW_FOLLOWER = """
import json, pathlib, sys, time
from sparsereel.launch import joining
joining.join(joining.membership())
from sparsereel.parallel import processes
downloaded = pathlib.Path(sys.argv[1])
with processes.leader_first():
    if not processes.is_leader():
        time.sleep(1)
        downloaded.touch()
print(json.dumps(downloaded.exists()))
"""


def test_the_leader_waits_for_the_others_to_do_what_it_did_first(tmp_path):
    assert outputs(SLOW_FOLLOWER, tmp_path / "downloaded") == [True, True]


# One process spends a while on its config, as on a download. XLA's two minutes begin as a backend starts.
SLOW_DOWNLOAD = """
import json, os, pathlib, sys, time
from jax._src import xla_bridge
from sparsereel.experiments import cli, command_line
downloaded, late_rank, *command = sys.argv[1:]
load = command_line.load_config

def load_slowly(*arguments):
    if os.environ["SPARSEREEL_RANK"] == late_rank:
        time.sleep(3)
        pathlib.Path(downloaded).touch()
    return load(*arguments)

def start_backend(platform):
    print(json.dumps(pathlib.Path(downloaded).exists()), flush=True)
    sys.exit(0)

command_line.load_config, xla_bridge._init_backend = load_slowly, start_backend
cli.main(command)
"""


@pytest.mark.parametrize(("command", "late_rank"), [("train", 1), pytest.param("sample", 0, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_no_backend_starts_until_every_process_has_its_download(tmp_path, command, late_rank):
    arguments = {
        "train": ["--config=smoke", f"--workdir={tmp_path / 'run'}"],
        "sample": ["--config=wan_lora", *flags(model__pretrained=WAN), "--prompt=a", f"--out={tmp_path / 'a.mp4'}"],
    }[command]
    assert outputs(SLOW_DOWNLOAD, tmp_path / "downloaded", late_rank, command, *arguments) == [True, True]
