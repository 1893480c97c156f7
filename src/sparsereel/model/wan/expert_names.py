"""Reads from the name of a checkpoint or a LoRA which of Wan 2.2's two experts it is for. Their tensors look alike."""

import re
from pathlib import Path
from typing import NamedTuple

# High or low as a word of its own, which camel case or a tag such as t2v may begin.
_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=(?i:2v|4b)))((?i:high|low))"
    r"(?:(?=(?i:noise))|(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
_NOISE = re.compile(r"[-_ .]?noise", re.IGNORECASE)
# An ordinary word after it makes a phrase, as in low_light. A version, a dtype or one of these tags does not.
_NEXT_WORD = re.compile(r"[-_ ]*+([A-Z]?[a-z]{3,}+|[A-Z]{3,}+)(?!\d)")
_TAGS = {"lora", "loras", "model", "full", "expert", "rank", "epoch", "step", "scaled", "final", "wan"}
_WAN_2_2 = re.compile(r"wan[-_ .]?2[._]?2(?![0-9])|(?<![a-z])a14b", re.IGNORECASE)
_PLAIN_FOLDERS = ("loras", "transformer")  # which say nothing, so the folder above them may


class _Mention(NamedTuple):
    """Locates the word that names an expert."""

    place: Path  # the file or folder that has it in its name
    word: re.Match[str]

    @property
    def expert(self) -> str:
        return self.word[0].lower()

    def renamed(self, expert: str) -> Path:
        """Returns the same place for `expert`. One that exists is taken even if its case or separators differ."""
        name, found = self.place.name, self.word[0]
        word = expert.upper() if found.isupper() else expert.title() if found.istitle() else expert
        wanted = self.place.with_name(name[: self.word.start()] + word + name[self.word.end() :])
        if wanted.exists():
            return wanted
        alike = (other for other in sorted(wanted.parent.glob("*")) if _letters(other.name) == _letters(wanted.name))
        return next(alike, wanted)

    @property
    def has_twin(self) -> bool:
        return self.renamed("low" if self.expert == "high" else "high").exists()


def experts_mentioned(path: str | Path, *, is_expert: bool = False) -> set[str]:
    """Returns the experts that a file's name mentions or, if it has none, that its folder's name does.

    High or low counts before "noise", beside a twin that has the other word, or as a tag in a name that says Wan 2.2.
    If the file is known to be an expert, either word counts wherever nothing else does.
    """
    return {mention.expert for mention in _mentions(Path(path), is_expert)}


def expert_named(path: str | Path) -> str:
    """Returns "high" or "low" if the path mentions that expert alone, and otherwise an empty string."""
    experts = experts_mentioned(path)
    return experts.pop() if len(experts) == 1 else ""


def path_of_expert(expert: str, path: str | Path) -> str:
    """Returns the path that differs from this one, which is of either expert, only in being of `expert`."""
    path = other = Path(path).expanduser()
    mentions = [found[0] for place in _named_places(path) if (found := _in_name(place, is_folder_above=place != path))]
    for mention in mentions or _mentions(path, is_expert=True)[:1]:  # A file and its folder may both say it.
        renamed = mention.renamed(expert) / other.relative_to(mention.place)
        other = other if other != path and other.exists() else renamed
    return str(other)


def says_wan_2_2(name: str) -> bool:
    return bool(_WAN_2_2.search(name))


def _mentions(path: Path, is_expert: bool) -> list[_Mention]:
    path = path.expanduser()
    for place in _named_places(path):
        if mentions := _in_name(place, is_folder_above=place != path):
            return mentions
    return [_Mention(path, word) for word in _WORD.finditer(path.name)] if is_expert else []


def _named_places(path: Path) -> list[Path]:
    """Returns the path, and then the folder whose name may speak for it."""
    if path.suffix not in (".safetensors", ".json") and path.name not in _PLAIN_FOLDERS:
        return [path]
    return [path, *[folder for folder in path.parents if folder.name not in _PLAIN_FOLDERS][:1]]


def _in_name(place: Path, *, is_folder_above: bool) -> list[_Mention]:
    name = place.name
    mentions = [_Mention(place, word) for word in _WORD.finditer(name)]
    with_noise = [
        mention
        for mention in mentions
        if (noise := _NOISE.match(name, mention.word.end()))
        # A folder above may be of something else, such as low_noise_clips.
        and (not is_folder_above or says_wan_2_2(name) or _ends_phrase(name, noise.end()))
    ]
    return with_noise or [own for own in mentions if own.has_twin or (says_wan_2_2(name) and _is_tag(own.word))]


def _is_tag(word: re.Match[str]) -> bool:
    following = _NEXT_WORD.match(word.string, word.end())
    stands_out = word[0].isupper() and following is not None and not following[1].isupper()  # as in HIGH_Lightning
    return stands_out or _ends_phrase(word.string, word.end())


def _ends_phrase(name: str, end: int) -> bool:
    following = _NEXT_WORD.match(name, end)
    return following is None or following[1].lower() in _TAGS


def _letters(name: str) -> str:
    return re.sub(r"[-_ .]", "", name).lower()
