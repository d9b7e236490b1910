"""The values of options that only a Python program can give: a data frame, and a model's class."""

import pickle
from dataclasses import dataclass
from typing import Any

from psgpu.errors import InputError


def is_frame(value: Any) -> bool:
    """Whether it is a data frame or an Arrow table. Asking their libraries would import them."""
    return isinstance(value, Frame) or hasattr(type(value), "columns") or hasattr(type(value), "column_names")


class Frame:
    """A data frame among an option's paths. Options are compared and copied, and its cells take part in neither."""

    def __init__(self, table: Any) -> None:
        self.table: Any = table.table if isinstance(table, Frame) else table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and self.table is other.table

    def __deepcopy__(self, copied: object) -> "Frame":
        return self

    def __repr__(self) -> str:
        return f"<{type(self.table).__name__}>"


@dataclass(frozen=True)
class PickledClass:
    """A model's class on its way to a worker's process, which cannot import one that a notebook has defined."""

    content: bytes

    @classmethod
    def of(cls, model_class: type) -> "PickledClass":
        import cloudpickle

        try:
            return cls(cloudpickle.dumps(model_class))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"the class {model_class.__name__} cannot be sent to a worker's process, as it uses something that "
                f"cannot be copied: {error}. With workers=0 it is trained in this process."
            ) from None

    def load(self) -> type:
        model_class: type = pickle.loads(self.content)
        return model_class
