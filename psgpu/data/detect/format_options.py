"""Which options go with which format."""

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Feed
from psgpu.config.sections import FormatName
from psgpu.errors import InputError

TABLES = ("csv", "tsv", "parquet", "arrow")


def check_format_options(name: FormatName, config: JobOptions, feed: Feed | None) -> None:
    if name != "multislot" and (feed or config.parse_content or config.parse_logkey):
        raise InputError(f"--data-feed, --parse-content and --parse-logkey are for MultiSlot text, not for {name}")
    if config.parse_ins_id and name in ("criteo", *TABLES):
        raise InputError(
            f"--parse-ins-id is not for {name} data, and MultiSlot text needs --data-feed. --ins-id names a column."
        )
