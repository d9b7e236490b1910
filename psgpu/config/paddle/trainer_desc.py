"""Options from Paddle's TrainerDesc."""

import re
from dataclasses import dataclass, field
from typing import Any

from psgpu.config.settings_text import parse_message, read_text
from psgpu.errors import InputError, nearest
from psgpu.protos import trainer_pb2

# Fields that Paddle knows and that its GPU trainer does not act on either.
_IDLE_FIELDS = """thread_num use_cvm dump_slot scale_datanorm copy_table_config adjust_ins_weight_config no_cvm
binding_cpu filelist thread_barrier loss_names xpu_send_list xpu_recv_list xpu_start_idx xpu_end_idx use_ps_gpu trainers
scale_sparse_gradient_with_batch_size trainer_id use_gpu_graph pull_dense_param section_param heter_section_param
data_desc"""

# Texts and comments are matched only so that nothing within them is taken for a name or a bracket.
_TOKEN = re.compile(
    r"""
      "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | (?:\#|//).*
    | (?P<opens>[{<]) | (?P<closes>[}>])
    | (?P<name>\w+) (?= (?:\s | (?:\#|//).*\n)* [:{<] )
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, kw_only=True)
class TrainerDesc:
    options: dict[str, Any] = field(default_factory=dict)  # only those that it sets
    fleet_desc: str = ""  # the text of a fleet descriptor, if it holds one
    warning: str | None = None  # names every setting that has no effect


def read_trainer_desc(path: str, allow_command: bool) -> TrainerDesc:
    text = read_text(path)
    desc = trainer_pb2.TrainerDesc()
    parse_message(text, desc, path, skip_unknown=True)
    unused = [*_idle_fields(text, path), *_unused_settings(desc, allow_command)]
    return TrainerDesc(
        options=_job_options(desc) | _dump_options(desc, allow_command),
        fleet_desc=desc.fleet_desc,
        warning=f"{path}: psgpu does not use: {'; '.join(unused)}" if unused else None,
    )


def _job_options(desc: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if desc.debug:
        options["profile"] = True
    if stat_vars := [*desc.downpour_param.stat_var_names, *desc.hogwild_param.stat_var_names]:
        options["stat_vars"] = tuple(dict.fromkeys(stat_vars))
    if desc.worker_places:
        options["workers"] = len(desc.worker_places)
    return options


def _dump_options(desc: Any, allow_command: bool) -> dict[str, Any]:
    if not (desc.dump_fields or desc.dump_param) or not desc.dump_fields_path:
        return {}
    options = {
        "dump_fields": tuple(desc.dump_fields),
        "dump_param": tuple(desc.dump_param),
        "dump_file_num": desc.dump_file_num,
    }
    if desc.user_define_dump_filename:
        options["dump_name"] = desc.user_define_dump_filename
    if desc.dump_converter and allow_command:
        options["dump_converter"] = desc.dump_converter
    if desc.is_dump_in_simple_mode:
        options["dump_format"] = "values"
        options["dump_decimals"] = desc.dump_num_decimals
    elif desc.enable_random_dump:
        options["dump_interval"] = desc.dump_interval
        options["dump_sampling"] = "id" if desc.random_with_lineid else "random"
    return options


def _unused_settings(desc: Any, allow_command: bool) -> list[str]:
    names_dumps = desc.dump_fields or desc.dump_param
    chooses_gpus = list(desc.worker_places) != list(range(len(desc.worker_places)))
    applies = {
        "dump_fields_path (dumps go under --output)": desc.dump_fields_path,
        "dump_fields and dump_param (dump_fields_path is empty)": names_dumps and not desc.dump_fields_path,
        "dump_converter (run only with --allow-pipe-command)": desc.dump_converter and not allow_command,
        "dump_fields_mode (a job never appends to another's dump)": desc.dump_fields_mode == "a",
        "mpi_rank and mpi_size (torchrun gives them)": desc.mpi_size > 1,
        "the GPU ids in worker_places (set CUDA_VISIBLE_DEVICES)": chooses_gpus,
        "check_nan_var_names (the loss, the gradients and the rows are always checked)": desc.check_nan_var_names,
        "fetch_config": desc.fetch_config.fetch_var_names,
        "skip_ops": desc.downpour_param.skip_ops or desc.hogwild_param.skip_ops,
    }
    return [note for note in applies if applies[note]]


def _idle_fields(text: str, path: str) -> list[str]:
    """Return the idle fields that the text sets. The parser skips all that it lacks, so a typo is raised here."""
    idle = _IDLE_FIELDS.split()
    known = [*trainer_pb2.TrainerDesc.DESCRIPTOR.fields_by_name, *idle]
    found = []
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["opens"]:
            depth += 1
        elif token["closes"]:
            depth -= 1
        elif (name := token["name"]) and depth == 0:
            if name not in known:
                line = text.count("\n", 0, token.start()) + 1
                raise InputError(f'{path}:{line}: TrainerDesc has no field "{name}".{nearest(name, known)}')
            if name in idle and name not in found:
                found.append(name)
    return found
