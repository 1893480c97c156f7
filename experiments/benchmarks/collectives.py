"""Reads a compiled program's text: what its collectives carry, and which kernels they overlap."""

import math
import re

_BYTES = {"pred": 1, "s8": 1, "u8": 1, "s16": 2, "bf16": 2, "f16": 2, "f32": 4, "s32": 4, "u32": 4}
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"= (.*?) (collective-permute|all-to-all|all-gather|all-reduce|reduce-scatter)\(")
_ASYNCHRONOUS = re.compile(r" [a-z-]+-(start|done)\(")
_ATTENTION_KERNEL = re.compile(r'op_name="[^"]*/sparse_attention_')


def bytes_sent(program: str, group: int) -> int:
    """Returns the bytes that one device sends in a CPU program whose collectives each run once among `group`."""
    total = 0
    for result, kind in _COLLECTIVE.findall(program):
        arrays = _ARRAY.findall(result)
        size = sum(_BYTES[dtype] * math.prod(int(n) for n in shape.split(",") if n) for dtype, shape in arrays)
        sent = {"collective-permute": group, "all-reduce": 2 * (group - 1), "reduce-scatter": group * (group - 1)}
        total += size * sent.get(kind, group - 1) // group
    return total


def attention_schedule(program: str) -> list[str]:
    """Returns the order of the tile exchanges and the sparse attention kernels in a program for a GPU."""
    events = []
    for line in program[program.index("\nENTRY") :].splitlines():
        edge = _ASYNCHRONOUS.search(line)
        if edge and "ragged-all-to-all" in line:
            events.append({"start": "send", "done": "wait"}[edge[1]])
        elif "mosaic_gpu" in line and _ATTENTION_KERNEL.search(line):
            events.append("kernel")
    return events
