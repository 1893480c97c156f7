import jax

from sparsereel.files import write_json_lines
from sparsereel.training.clock import StepClock


def tick(clock, step, seconds, work=lambda: None):
    clock.start_step()
    work()
    return clock.end_step(step, seconds)


def test_a_step_that_compiles_counts_as_long_as_the_next(tmp_path):
    program = jax.jit(lambda x: x + 1)
    with StepClock(tmp_path / "none", steps_done=0) as clock:
        totals = [tick(clock, 1, 2), tick(clock, 2, 50, lambda: program(1)), tick(clock, 3, 3, lambda: program(2))]
    assert totals == [2, 2, 8]


def test_a_resumed_run_counts_on_from_its_checkpoint(tmp_path):
    write_json_lines(log := tmp_path / "log", [{"step": step, "train_seconds": 10 * step} for step in (2, 4, 6)])
    with StepClock(log, steps_done=5) as clock:
        assert tick(clock, 6, 1) == 42
    with StepClock(log, steps_done=0) as clock:
        assert tick(clock, 1, 1) == 1
