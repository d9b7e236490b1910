"""Options from Paddle's TrainerDesc."""

import re
from dataclasses import dataclass
from typing import Any

from psgpu.config.settings_text import parse_message, read_text
from psgpu.errors import InputError, nearest
from psgpu.protos import trainer_pb2

# Paddle's GPU trainer does not act on these either.
_IDLE = """thread_num use_cvm dump_slot scale_datanorm copy_table_config adjust_ins_weight_config no_cvm binding_cpu
filelist thread_barrier loss_names xpu_send_list xpu_recv_list xpu_start_idx xpu_end_idx use_ps_gpu trainers
scale_sparse_gradient_with_batch_size trainer_id use_gpu_graph pull_dense_param section_param heter_section_param
data_desc"""


@dataclass(frozen=True)
class TrainerDesc:
    options: dict[str, Any]
    fleet_desc: str
    unused: list[str]


def read_trainer_desc(path: str, allow_command: bool) -> TrainerDesc:
    desc, text = trainer_pb2.TrainerDesc(), read_text(path)
    parse_message(text, desc, path, skip_unknown=True)
    idle, known = _IDLE.split(), list(desc.DESCRIPTOR.fields_by_name)
    unused = []
    for name, line in _top_level_names(text):
        if name not in (*known, *idle):
            raise InputError(f'{path}:{line}: TrainerDesc has no field "{name}".{nearest(name, [*known, *idle])}')
        unused += [name] * (name in idle)

    workers = desc.downpour_param, desc.hogwild_param
    options: dict[str, Any] = {
        "profile": desc.debug,
        "stat_vars": tuple(dict.fromkeys(name for worker in workers for name in worker.stat_var_names)),
        "workers": len(desc.worker_places) or None,
    }
    dumps = desc.dump_fields or desc.dump_param
    if dumps and desc.dump_fields_path:
        options |= {
            "dump_fields": tuple(desc.dump_fields),
            "dump_param": tuple(desc.dump_param),
            "dump_file_num": desc.dump_file_num,
            "dump_name": desc.user_define_dump_filename or None,
            "dump_converter": desc.dump_converter if allow_command and desc.dump_converter else None,
        }
        if desc.is_dump_in_simple_mode:
            options |= {"dump_format": "values", "dump_decimals": desc.dump_num_decimals}
        elif desc.enable_random_dump:
            options |= {
                "dump_interval": desc.dump_interval,
                "dump_sampling": "id" if desc.random_with_lineid else "random",
            }
    notes = {
        "dump_fields_path (dumps go under --output)": desc.dump_fields_path,
        "dump_fields and dump_param (dump_fields_path is empty)": dumps and not desc.dump_fields_path,
        "dump_converter (run only with --allow-pipe-command)": desc.dump_converter and not allow_command,
        "dump_fields_mode (a job never appends to another's dump)": desc.dump_fields_mode == "a",
        "mpi_rank and mpi_size (torchrun gives them)": desc.mpi_size > 1,
        "the GPU ids in worker_places (set CUDA_VISIBLE_DEVICES)": list(desc.worker_places)
        != [*range(len(desc.worker_places))],
        "check_nan_var_names (the loss, the gradients and the rows are always checked)": desc.check_nan_var_names,
        "fetch_config": desc.fetch_config.fetch_var_names,
        "skip_ops": any(worker.skip_ops for worker in workers),
    }
    return TrainerDesc(
        options, desc.fleet_desc, [*dict.fromkeys(unused), *(note for note, holds in notes.items() if holds)]
    )


def _top_level_names(text: str) -> list[tuple[str, int]]:
    names, depth = [], 0
    for token in re.finditer(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?:#|//).*|[{}<>]|(\w+)(?=\s*[:{<])""", text):
        depth += (token[0] in "{<") - (token[0] in "}>")
        if token[1] and not depth:
            names.append((token[1], text.count("\n", 0, token.start()) + 1))
    return names
