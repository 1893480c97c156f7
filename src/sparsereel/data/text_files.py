"""Reads text as editors and spreadsheets save it, whatever the locale."""

import codecs
import logging
import re
import unicodedata
from pathlib import Path

from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)
_MARKS = (  # UTF-32's begins as UTF-16's does, so it comes first
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)
# Almost any bytes are valid Windows-1252. These mark other text: a run of high bytes (Cyrillic, Chinese, Korean),
# Shift JIS's kana, and UTF-8's accents and punctuation in a file that mixes the two.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x82\x83]|[\xc2\xc3][\x80-\xbf]|\xe2\x80")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class UnreadableTextError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} {reason}")
        self.path, self.reason = path, reason


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, with every line ending in a bare line feed."""
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise UnreadableTextError(path, f"is too large: it has {size:,} bytes, and the limit is {max_bytes:,}")
        if path.is_dir():
            raise UnreadableTextError(path, "is a folder")
        text = _decode(path, path.read_bytes())
    except OSError as error:
        raise UnreadableTextError(path, f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UnreadableTextError(path, "is not UTF-8, UTF-16 or Windows-1252: save it as UTF-8") from error
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        cause = "so it is damaged, or is UTF-16 with no byte-order mark"
        raise UnreadableTextError(path, f"has a NUL in line {line}, {cause}: save it as UTF-8")
    # Files that were joined end to end have a mark at the start of each part.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path, max_bytes: int) -> list[str]:
    """Stripped lines, up to the last that is not blank. `splitlines` would also split a caption at U+2028."""
    text = read_text(path, max_bytes).rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


def tidy(text: str) -> str:
    """One spelling for text that looks the same, whether it came from macOS, a web page or a terminal."""
    text = _COLOUR_CODE.sub("", text).replace("\r\n", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text.strip())


def _decode(path: Path, data: bytes) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return data.decode(encoding)
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        if _NOT_WESTERN.search(data):
            raise
    text = data.decode("cp1252")
    _logger.warning("%s is not UTF-8, and is read as Windows-1252", path)
    return text
