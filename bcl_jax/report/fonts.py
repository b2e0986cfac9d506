"""Installed fonts for the characters that matplotlib's own lacks, such as Chinese ones."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

DEFAULT = "DejaVu Sans"


@functools.cache
def _characters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    with contextlib.suppress(OSError, RuntimeError):
        if (font := FT2Font(path)).scalable:
            return frozenset(map(chr, font.get_charmap()))
    return frozenset()


def _installed() -> Iterator[Any]:
    """Upright fonts, the regular sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts, fontManager

    # matplotlib lists the fonts once, and misses any that were installed since.
    for path in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            fontManager.addfont(path)
    for font in sorted(
        fontManager.ttflist, key=lambda f: (f.weight != 400, "Sans" not in f.name, f.name, f.fname)
    ):
        # Last Resort has a placeholder for every character.
        if font.style == "normal" and "lastresort" not in font.name.replace(" ", "").lower():
            yield font


@functools.cache
def _fallbacks(lacking: frozenset[str]) -> tuple[list[str], str]:
    families = []
    fonts = list(_installed()) if lacking else []
    while lacking:
        best = max(fonts, key=lambda font: len(lacking & _characters(font.fname)), default=None)
        if not best or lacking.isdisjoint(_characters(best.fname)):
            break
        families.append(best.name)
        lacking -= _characters(best.fname)
    return families, "".join(sorted(lacking))


def fallbacks(text: str) -> tuple[list[str], str]:
    """The families that `text` needs beside the default, and the characters that none has."""
    from matplotlib.font_manager import findfont

    return _fallbacks(frozenset(text) - _characters(findfont(DEFAULT)) - {"\n"})
