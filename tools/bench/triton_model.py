"""The model of Triton's Python backend, which calls onnxruntime. It runs in Triton's own processes."""

from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # two were no quicker
        path = Path(arguments["model_repository"], "dense.onnx")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            (predictions,) = self.session.run(None, inputs)
            responses.append(backend.InferenceResponse([backend.Tensor("prediction", predictions)]))
        return responses
