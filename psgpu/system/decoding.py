"""The one place where the encoding of a user's file is chosen. The library goes by fixed rules, not by odds."""


def decoded(data: bytes) -> str:
    """Return a small file's text: in the encoding of its byte order mark, or UTF-8, or else Windows' Western one."""
    from bs4.dammit import UnicodeDammit  # slow to import

    if not data:  # it would give the text b''
        return ""
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def marked_encoding(head: bytes) -> str | None:
    """Return the encoding that a byte order mark at the start of some data names. Decoding keeps that mark."""
    from bs4.dammit import EncodingDetector  # slow to import

    _, encoding = EncodingDetector.strip_byte_order_mark(head)
    return encoding


def is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True
