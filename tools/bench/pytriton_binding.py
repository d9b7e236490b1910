"""Triton as pytriton sets it up: with the model in a function of this process. It runs in the peer's environment.

Arguments: the ONNX file, the model's name, the gRPC port and the HTTP port. It ends when its input does.
"""

import sys
from typing import Any

import numpy as np
import onnxruntime
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def _tensor(described: Any) -> Tensor:
    return Tensor(name=described.name, dtype=np.float32, shape=(-1, *described.shape[1:]))


def main(export: str, name: str, grpc_port: str, http_port: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(export, options, providers=["CPUExecutionProvider"])
    config = TritonConfig(
        grpc_address="127.0.0.1",
        grpc_port=int(grpc_port),
        http_address="127.0.0.1",
        http_port=int(http_port),
        allow_metrics=False,
        allow_sagemaker=False,
        allow_vertex_ai=False,
        exit_timeout_secs=2,
    )
    with Triton(config=config) as triton:
        triton.bind(
            name,
            lambda requests: [{"prediction": session.run(None, dict(request))[0]} for request in requests],
            inputs=[_tensor(own) for own in session.get_inputs()],
            outputs=[_tensor(own) for own in session.get_outputs()],
            config=ModelConfig(batching=False),
        )
        print("ready", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
