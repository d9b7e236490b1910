"""Names and values from a dump, made fit to be shown to people."""

import unicodedata

# Control characters, format characters such as those that turn the direction of writing, and line separators.
_HIDDEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # format characters, but part of ordinary Persian and Indic words, and of emoji


def visible(text: str) -> str:
    """Write hidden characters as escapes, so that data can neither steer a terminal nor reorder what is around it."""
    if text.isprintable():
        return text
    return "".join(ascii(character)[1:-1] if _is_hidden(character) else character for character in text)


def shortened(text: str, most: int) -> str:
    """At most that many characters. The middle goes, as long values such as URLs often differ only at their ends."""
    if len(text) <= most:
        return text
    tail = most // 3
    return f"{text[: most - tail - 1]}…{text[-tail:]}"


def _is_hidden(character: str) -> bool:
    return unicodedata.category(character) in _HIDDEN_CATEGORIES and character not in _JOINERS
