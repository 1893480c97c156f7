"""Tells a file that was cut short, by the bytes that its container says it has.

Frame counts and durations cannot tell: whole files often carry wrong ones.
"""

from pathlib import Path

from av.video.stream import VideoStream

_MATROSKA_SEGMENT = bytes.fromhex("18538067")


def is_cut_short(path: Path, stream: VideoStream) -> bool:
    size, kind = path.stat().st_size, stream.container.format.name.split(",")[0]
    if kind == "mov":
        index = stream.index_entries
        return len(index) > 0 and (last := index[len(index) - 1]).pos + last.size > size
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(max(size - 256, 0))
        tail = file.read()
    if kind == "matroska":
        return _matroska_size(head) > size
    if kind == "avi":
        return size < int.from_bytes(head[4:8], "little") < 0xFFFFFFFF  # a streamed file leaves all bits set
    return kind == "gif" and b"\0;" not in tail  # its trailer


def _matroska_size(head: bytes) -> int:
    """Where the segment ends, or 0 for a live recording, which does not say."""
    before, mark, rest = head.partition(_MATROSKA_SEGMENT)
    if not rest:
        return 0
    width = 9 - rest[0].bit_length()  # the leading zeros give the number's own length
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(rest[:width]) & unknown
    return 0 if length == unknown else len(before) + len(mark) + width + length
