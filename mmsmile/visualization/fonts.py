"""Font selection for class names in any script. Pillow's built-in font has only ASCII."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font

logger = logging.getLogger(__name__)

# It ships with matplotlib, and covers Latin, Greek, Cyrillic, Arabic, Hebrew and more.
DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


@cache
def choose_font(text: str) -> tuple[str, str]:
    """Find a font that can render a text.

    Args:
        text: A caption.

    Returns:
        The path of the font, and the text to render. If no installed font has all the characters,
        those that `DEFAULT_FONT` lacks are replaced by their code points, so that different names
        still look different.
    """
    missing = _find_missing_characters(DEFAULT_FONT, text)
    if not missing:
        return DEFAULT_FONT, text
    # The first import builds matplotlib's font cache, which takes seconds.
    from matplotlib.font_manager import findSystemFonts

    # The "Last Resort" font has a placeholder for every character.
    for path in sorted(path for path in findSystemFonts() if "lastresort" not in path.lower()):
        if not _find_missing_characters(path, text):
            return path, text
    logger.warning("No installed font can draw %r, so it is captioned by its code points.", text)
    return DEFAULT_FONT, text.translate({ord(char): f"<U+{ord(char):04X}>" for char in missing})


def _find_missing_characters(font_path: str, text: str) -> set[str]:
    with suppress(OSError, RuntimeError):
        font = FT2Font(font_path)
        if font.scalable:
            return {char for char in text if not font.get_char_index(ord(char))}
    return set(text)
