"""Which dense model a job has, and how it is called."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from psgpu.config.python_values import PickledClass


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    name: str  # a built-in model's, FILE.py:Class or module:Class
    arguments: dict[str, Any]  # for its class
    use_cvm: bool
    data_norm: bool
    bf16: bool
    tf32: bool  # on a GPU; a CPU that predicts with such a model computes in fp32
    stat_vars: tuple[str, ...]
    given_class: type | PickledClass | None = None  # if there is one, `name` is not imported

    @classmethod
    def from_options(cls, options: Mapping[str, Any], given_class: type | PickledClass | None = None) -> Self:
        """`options` are resolved: a job's own, or those that a checkpoint holds."""
        arguments = dict(options["model_arg"])
        if options["hidden"] is not None:
            arguments["hidden"] = list(options["hidden"])
        for name in ("dropout", "batch_norm"):
            if options[name] is not None:
                arguments[name] = options[name]
        return cls(
            name=options["model"],
            arguments=arguments,
            use_cvm=bool(options["use_cvm"]),
            data_norm=bool(options["data_norm"]),
            bf16=options["precision"] == "bf16",
            tf32=options["precision"] == "tf32",
            stat_vars=tuple(options["stat_vars"]),
            given_class=given_class,
        )
