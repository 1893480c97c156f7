"""Turns a caption or a prompt into the model's text input: word numbers, or a text encoder's output."""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.data.prepared.arrays import open_array
from sparsereel.data.prepared.index import Prepared
from sparsereel.data.prepared.stores import store_prompts
from sparsereel.data.words import encode_words, warn_if_cut
from sparsereel.encoders.folders import TextEncoder
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.files import cache_root

_logger = logging.getLogger(__name__)


class Texts:
    """Maps captions and prompts to the model's text input.

    A `vocabulary` of 0 means that a text encoder is used. A text must then be passed to `add` before it is looked up.
    """

    def __init__(self, length: int, vocabulary: int, *folders: Prepared) -> None:
        self._length, self._vocabulary = length, vocabulary
        self._arrays: dict[str, Path] = {}
        self._has_cut = False
        for prepared in folders:
            if prepared.empty_text:
                self._arrays[""] = prepared.empty_text
                self._arrays |= {clip.caption: clip.text for clip in prepared.clips if clip.text}

    def add(self, texts: Collection[str], encoder: str, encoders: Encoders) -> None:
        """Makes these texts ready to look up, running the encoder on those that are neither prepared nor cached."""
        if self._vocabulary:
            warn_if_cut(texts, self._length)
        elif new := [text for text in texts if text not in self._arrays]:
            if not encoder:
                raise InputError(f"data.text_encoder is not set, so {new[0]!r:.60} cannot be encoded")
            folder = cache_root() / ("float32-texts" if encoders.is_exact else "texts")  # a GPU encodes in bfloat16
            self._arrays |= store_prompts(new, folder, TextEncoder(encoder), encoders)

    def __getitem__(self, text: str) -> np.ndarray:
        """Returns word numbers of shape [L], or the text encoder's output of shape [L, text_dim]."""
        if self._vocabulary:
            return encode_words(text, self._length, self._vocabulary)
        return self._padded(open_array(self._arrays[text], f"the text {text!r:.60}"), text)

    def _padded(self, tokens: Float[np.ndarray, "tokens text_dim"], text: str) -> Float[np.ndarray, "L text_dim"]:
        """Cuts or pads an encoded text to the model's length. Wan attends to the padding's zeros like any token."""
        if len(tokens) > self._length and not self._has_cut:
            self._has_cut = True
            _logger.warning("only the first %d tokens count (model.text_length), as in %.60r", self._length, text)
        return np.pad(tokens[: self._length], [(0, max(self._length - len(tokens), 0)), (0, 0)])
