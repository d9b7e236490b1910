"""How to read a file that arrives after its job has begun."""

from dataclasses import dataclass, replace

from psgpu.config.job import JobOptions
from psgpu.data.paths import DataFile, describe_found
from psgpu.errors import InputError
from psgpu.system.storage import Location, Status


@dataclass(frozen=True, kw_only=True)
class LaterFiles:
    """The format and the columns' roles stay the job's. A text table's dialect is detected from that file alone."""

    options: JobOptions  # for those that describe text
    format_name: str
    header_names: tuple[str, ...]  # by which a table's header is known, the label first. Other formats have none
    command: str | None  # that text passes through

    def describe(self, location: Location, status: Status) -> DataFile:
        """Raise InputError if it cannot be read so."""
        (file,) = describe_found({location: status})
        if file.container and not self.header_names:
            raise InputError(f"{file.path}: this is {file.container} data, and the job reads {self.format_name} lines")
        if file.container:
            return file
        if self.options.encoding:
            file = replace(file, encoding=self.options.encoding)
        if self.command:
            file = replace(file, command=self.command, command_timeout=self.options.timeout)
        if self.header_names:
            from psgpu.data.detect.tables.dialects import with_dialects  # pyarrow is slow to import

            (file,) = with_dialects([file], self.options, self.header_names)
        return file
