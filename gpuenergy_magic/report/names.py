"""Shortens several names at once, and keeps the words in which they differ."""

import re
from collections.abc import Iterable, Sequence

from .units import printable

_WORD = re.compile(r"/?[^\s/,]{1,24}(?:[/,]\s*|\s+|$)|[^\W_]{1,16}[_.=-]?|.")
"""Names are cut only between words. A folder or `batch=8` is a word; a long word is split."""
_Tree = dict[str, "_Tree"]
"""Each word that can come next in a name, with the words that can follow it."""


def shortened_apart(names: Iterable[str], length: int) -> dict[str, str]:
    """Map each name to a printable one of about `length`, or longer if that tells it apart."""
    shown = {name: printable(name) for name in names}
    if all(len(text) <= length for text in shown.values()):
        return shown
    words = {name: _WORD.findall(text) for name, text in shown.items()}
    forks = _forks(words)
    return {
        name: text if len(text) <= length else _around(words[name], forks[name], length)
        for name, text in shown.items()
    }


def _forks(words: dict[str, list[str]]) -> dict[str, list[int]]:
    """Return, for each name, the places of the words where it first differs from another name."""
    tree: _Tree = {}
    paths = {}
    for name, own in words.items():
        paths[name] = path = [tree]
        for word in [*own, ""]:  # the empty word marks the name's end
            path.append(path[-1].setdefault(word, {}))
    return {
        name: [min(place, len(words[name]) - 1) for place, node in enumerate(path) if len(node) > 1]
        for name, path in paths.items()
    }


def _around(words: Sequence[str], forks: Sequence[int], length: int) -> str:
    """Return the words at the forks, and as many words near them and near the start as fit."""
    kept = set(forks) or {0}
    for place in forks:
        # A long `name=value` was split. Keep its next pieces, or the value would be lost.
        for following in range(place + 1, min(place + 4, len(words))):
            if not words[following - 1].endswith(("_", ".", "=", "-")):
                break
            kept.add(following)
    for reach in range(1, length):
        nearby = [*(fork + side * reach for fork in forks for side in (-1, 1)), reach - 1]
        for place in nearby:
            if 0 <= place < len(words) and place not in kept:
                if len(_joined(words, kept | {place})) > length:
                    return _joined(words, kept)
                kept.add(place)
    return _joined(words, kept)


def _joined(words: Sequence[str], kept: set[int]) -> str:
    """Join the kept words, with an ellipsis wherever words were left out."""
    text, last = "", -1
    for place in sorted(kept):
        text += words[place] if place == last + 1 else f"…{words[place]}"
        last = place
    return text if last == len(words) - 1 else f"{text}…"
