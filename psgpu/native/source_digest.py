"""A digest of a source file together with every file of this package that it imports, directly or not.

A kernel can reach another file's functions and constants only through imports, so this digest changes with all that is
compiled into it. Imports are found by a pattern, because parsing the files would slow every start-up. They must be
absolute. A test compares the pattern with Python's parser on the whole package.
"""

import functools
import hashlib
import os
import re
from typing import NamedTuple

_PACKAGE = __name__.partition(".")[0]
_IMPORT_ROOT = os.path.abspath(__file__).rsplit(os.sep, __name__.count(".") + 1)[0]  # the folder that holds the package

# "from MODULE import NAMES", where the names may be in brackets over several lines, or "import MODULE".
_IMPORT = re.compile(rf"from ({_PACKAGE}[\w.]*) import (\([^)]*\)|.*)|import ({_PACKAGE}[\w.]*)")


class _Source(NamedTuple):
    digest: bytes
    imported_files: frozenset[str]


@functools.cache
def source_digest(path: str) -> str:
    """Sixteen hex digits that depend on the files' contents alone. A process reads each file once."""
    digests = sorted(_read(file).digest for file in reachable_files(path))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def reachable_files(path: str) -> set[str]:
    """The file itself and the package's files that it imports, directly or not."""
    found = {path}
    unread = [path]
    while unread:
        new = _read(unread.pop()).imported_files - found
        found.update(new)
        unread.extend(new)
    return found


@functools.cache
def _read(path: str) -> _Source:
    with open(path, "rb") as file:
        content = file.read()
    imported: set[str | None] = set()
    for from_module, names, whole_module in _IMPORT.findall(content.decode(errors="replace")):
        module = from_module or whole_module
        module_file = _file_of(module)
        imported.add(module_file)
        if module_file is None or module_file.endswith("__init__.py"):  # a name from a package may be a module
            imported.update(_file_of(f"{module}.{name}") for name in re.findall(r"\w+", names))
    return _Source(hashlib.sha256(content).digest(), frozenset(file for file in imported if file is not None))


@functools.cache
def _file_of(module: str) -> str | None:
    stem = os.path.join(_IMPORT_ROOT, *module.split("."))
    for path in (stem + ".py", os.path.join(stem, "__init__.py")):
        if os.path.isfile(path):
            return path
    return None
