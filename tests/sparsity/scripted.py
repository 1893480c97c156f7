"""Measurements that are functions of the step, with which a config's schedule runs at its real size with no model."""

import zlib

import numpy as np

from sparsereel.experiments.command_line import load_config

BREAK_EVEN, STRETCH = 0.4, 4
_WAN = {"model.init_from": "a run"}
# Each packaged config that has DSV layers, and then the keys that none of them sets.
CASES = {
    "smoke": ("smoke", {}),
    "demo": ("demo", {}),
    "demo_gpu": ("demo_gpu", {"steps": 2400}),
    "study": ("study", {"steps": 700}),
    "dsv_0_8b": ("dsv_0_8b", {"steps": 700}),
    "dsv_2_7b": ("dsv_2_7b", {"steps": 700}),
    "dsv_30b": ("dsv_30b", {"steps": 700}),
    "wan_1_3b": ("wan_1_3b", _WAN | {"steps": 700}),
    "wan_1_3b from scratch": ("wan_1_3b", {"steps": 700}),
    "wan_5b": ("wan_5b", _WAN | {"steps": 700}),
    "wan_14b": ("wan_14b", _WAN | {"steps": 700}),
    "wan_lora": ("wan_lora", _WAN),
    "wan_distill": ("wan_distill", _WAN),
    "a late switch": ("wan_lora", _WAN | {"steps": 500, "sparsity.switch_step": 260}),
    "a warm-up alone": ("wan_lora", _WAN | {"steps": 200}),
    "budgets by mass after a warm-up": ("wan_lora", _WAN | {"steps": 500, "sparsity.tolerance": 0.0}),
    "a density after a warm-up": ("wan_lora", _WAN | {"steps": 500, "sparsity.density": 0.1}),
    "calibration from scratch": ("study", {"sparsity.switch_step": 101, "sparsity.mean_density": 0.1}),
    "no dispatcher": ("study", {"steps": 700, "sparsity.dispatch": False, "sparsity.tile_stretches": (16,)}),
    "mixed kinds": ("study", {"steps": 700, "attention.kind": "dsv,window", "sparsity.break_even": 0.2}),
}


def config_of(case):
    name, changes = CASES[case]
    return load_config(name, []).changed(changes)


def profiles(step, layers, heads, granules):
    """Attention that sharpens with the step, more in later layers, and a predictor that catches up with it."""
    sharpness = 1 + min(step, 400) / 400 * np.linspace(2, 40, layers)[:, None] * np.linspace(0.5, 1.5, heads)
    best = 1 - (1 - np.arange(1, granules + 1) / granules) ** sharpness[..., None]
    recall = 1 - 0.5 * 0.5 ** (step / 30)
    return list(zip(np.float32(0.5 / sharpness), np.float32(best), np.float32(recall * best), strict=True))


def calibrated(layers, heads):
    return np.float32(np.linspace(0.02, 0.7, layers)[:, None] * np.linspace(0.5, 1.4, heads))


def described(*, stage, trains, rate, profiles, stretch, budgets):
    read = f"{budgets.mean():.3f} granules ({zlib.crc32(np.int32(budgets).tobytes()):08x})"
    return f"stage {stage}, {'trains' if trains else 'frozen'}, rate {rate}, stretch {stretch}, {read}" + "*" * profiles


def changes(rows):
    """Each step that differs from the one before it."""
    return [[step, row] for step, row in enumerate(rows, start=1) if step == 1 or row != rows[step - 2]]
