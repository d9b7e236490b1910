"""Which options go with which format."""

from psgpu.config.characters import given_character
from psgpu.config.job import JobOptions
from psgpu.config.options import flag
from psgpu.config.paddle.data_feed import Feed
from psgpu.config.sections import FormatName
from psgpu.errors import InputError, warn

TABLES = ("csv", "tsv", "parquet", "arrow")

_DIALECT_OPTIONS = ("delimiter", "quote", "escape", "decimal", "columns")


def check_format_options(name: FormatName, config: JobOptions, feed: Feed | None, is_new_model: bool) -> None:
    if name != "multislot" and (feed or config.parse_content or config.parse_logkey):
        raise InputError(f"--data-feed, --parse-content and --parse-logkey are for MultiSlot text, not for {name}")
    if config.parse_ins_id and name in ("criteo", *TABLES):
        raise InputError(
            f"--parse-ins-id is not for {name} data, and MultiSlot text needs --data-feed. --ins-id names a column."
        )
    if name not in TABLES:
        _check_line_format(name, config, is_new_model)


def dialect_options(config: JobOptions) -> list[str]:
    """Return the names of the options that are given and that describe a text table."""
    return [name for name in _DIALECT_OPTIONS if getattr(config, name) not in (None, ())]


def _check_line_format(name: FormatName, config: JobOptions, is_new_model: bool) -> None:
    given = dialect_options(config)
    if name == "criteo" and given_character("delimiter", config.delimiter) in (",", "\t"):
        given.remove("delimiter")
    if given:
        raise InputError(
            f"{flag(given[0])} is for text tables, and this is {name} data. Leave it out, or give --format csv."
        )
    for option in ("positive", "coerce"):
        if getattr(config, option):
            message = f"{flag(option)} is for tables, and this is {name} data"
            if is_new_model:
                raise InputError(message)
            warn(message)  # it may come from the checkpoint
