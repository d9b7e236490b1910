"""Paddle's DataFeedDesc: the slots of MultiSlot lines, in order."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass

from psgpu.config.settings_text import other_fields, parse_message, read_text
from psgpu.config.slot import Slot
from psgpu.errors import InputError
from psgpu.protos import feed_pb2
from psgpu.schema import MAX_SLOTS

# Strings and comments are matched too, so that a field's name inside them does not count.
_NAME_FIELD = re.compile(r""""[^"\n]*"|'[^'\n]*'|#.*|//.*|(?P<field>\bname\s*:)""")


@dataclass(frozen=True)
class Feed:
    slots: tuple[Slot, ...]
    batch_size: int  # per worker
    warning: str | None  # names every setting that has no effect
    command: str | None  # the pipe_command, if it is to be run
    text: str  # the description as it was given


def read_feed(path: str, allow_command: bool = False) -> Feed:
    return parse_feed(read_text(path), path, allow_command)


def parse_feed(text: str, path: str, allow_command: bool) -> Feed:
    """`path` names the text in messages. The pipe_command is kept only with `allow_command`."""
    if _has_too_many_names(text):  # before protobuf, which takes many seconds for such a text
        raise _too_many_slots(path)
    feed = feed_pb2.DataFeedDesc()
    parse_message(text, feed, path)
    listed = feed.multi_slot_desc.slots
    if not listed:
        raise InputError(f"{path}: no slots under multi_slot_desc")
    if len(listed) > MAX_SLOTS:
        raise _too_many_slots(path)
    if feed.batch_size < 1:
        raise InputError(f"{path}: batch_size is {feed.batch_size}; it must be at least 1")
    if feed.input_type:
        raise InputError(f"{path}: input_type {feed.input_type} is not supported: a line must be one sample")
    name, count = Counter(slot.name for slot in listed).most_common(1)[0]
    if count > 1:
        raise InputError(f'{path}: slot "{name}" is listed {count} times')

    none_used = not any(slot.is_used for slot in listed)
    slots = []
    for position, slot in enumerate(listed, 1):
        if not slot.name:
            raise InputError(f"{path}: slot number {position} has no name")
        if not slot.type.startswith(("u", "f")):  # Paddle looks at the first letter only
            raise InputError(f'{path}: slot "{slot.name}" has type "{slot.type}"; it must be uint64 or float')
        used = slot.is_used or none_used
        slots.append(Slot(slot.name, holds_keys=slot.type.startswith("u"), used=used, width=_declared_width(slot)))

    unused = [
        *other_fields(feed, "name", "batch_size", "multi_slot_desc", "input_type", "pipe_command"),
        *other_fields(feed.multi_slot_desc, "slots"),
    ]
    command = None if feed.pipe_command.strip() in ("", "cat") else feed.pipe_command
    if command and not allow_command:
        unused.append("pipe_command (run only with --allow-pipe-command; without it the files must be MultiSlot text)")
        command = None
    notes = []
    if none_used:
        notes.append(f"no slot is marked is_used, so all {len(slots)} are used")
    if unused:
        notes.append(f"psgpu does not use: {', '.join(unused)}")
    warning = f"{path}: {'; '.join(notes)}" if notes else None
    return Feed(slots=tuple(slots), batch_size=feed.batch_size, warning=warning, command=command, text=text)


def _has_too_many_names(text: str) -> bool:
    """Whether the text has more names than the most slots and the feed itself need."""
    names = (match for match in _NAME_FIELD.finditer(text) if match["field"])
    return any(itertools.islice(names, MAX_SLOTS + 1, None))


def _too_many_slots(path: str) -> InputError:
    return InputError(
        f"{path}: it lists more than {MAX_SLOTS:,} slots, the limit. Unused ones count too. "
        "Join slots or leave some out, in the feed and in the files: one slot may hold many keys or floats."
    )


def _declared_width(slot: feed_pb2.Slot) -> int | None:
    sizes = [size for size in slot.shape if size > 0]  # -1 stands for the batch
    return math.prod(sizes) if slot.is_dense and sizes else None
