"""The Open Inference Protocol over HTTP."""

from typing import Any

import msgspec

import psgpu
from psgpu.rpc import wire
from psgpu.scoring.inputs.tensors import Header
from psgpu.scoring.service.inference import EXTENSIONS, PLATFORM, SERVER_NAME, Inference
from psgpu.scoring.service.json_messages import JSON_LENGTH_HEADER, InferRequest
from psgpu.server.port.http_port import Reply, Request, Route
from psgpu.server.port.lane import Lane

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


class HttpInference:
    """Its routes are named after the gRPC methods that do the same."""

    def __init__(self, inference: Inference, scoring: Lane) -> None:
        self._inference = inference
        self._scoring = scoring

    def routes(self) -> list[Route]:
        return [
            Route("ServerLive", "GET", ["/v2/health/live"], self._server_live, needs_token=False),
            Route("ServerReady", "GET", ["/v2/health/ready"], self._server_ready, needs_token=False),
            Route(
                "ModelReady", "GET", [f"{path}/ready" for path in _MODEL_PATHS], self._model_ready, needs_token=False
            ),
            Route("ServerMetadata", "GET", ["/v2", "/v2/"], self._server_metadata),
            Route("ModelMetadata", "GET", _MODEL_PATHS, self._model_metadata),
            Route("ModelInfer", "POST", [f"{path}/infer" for path in _MODEL_PATHS], self._infer, lane=self._scoring),
        ]

    def _server_live(self, request: Request) -> Reply:
        return _json({"live": True})

    def _server_ready(self, request: Request) -> Reply:
        if not self._inference.is_ready:
            raise wire.Unavailable("the server is not ready")
        return _json({"ready": True})

    def _model_ready(self, request: Request) -> Reply:
        self._inference.describe(*_model_of(request))  # it raises the reason, if there is no such model
        self._server_ready(request)
        return _json({"name": self._inference.name, "ready": True})

    def _server_metadata(self, request: Request) -> Reply:
        return _json({"name": SERVER_NAME, "version": psgpu.__version__, "extensions": EXTENSIONS})

    def _model_metadata(self, request: Request) -> Reply:
        model = self._inference.describe(*_model_of(request))
        return _json(
            {
                "name": self._inference.name,
                "versions": [str(model.version.number)],
                "platform": PLATFORM,
                "inputs": [_tensor_metadata(header) for header in model.inputs],
                "outputs": [_tensor_metadata(header) for header in model.outputs],
            }
        )

    def _infer(self, request: Request) -> Reply:
        asked = InferRequest(request.body, request.headers.get(JSON_LENGTH_HEADER))
        scored = self._inference.infer(*_model_of(request), asked.tensors, asked.wanted)
        body = asked.reply(self._inference.name, scored)
        if body.json_length is None:
            return Reply(body.content)
        return Reply(body.content, "application/octet-stream", {JSON_LENGTH_HEADER: str(body.json_length)})


def _model_of(request: Request) -> tuple[str, str]:
    return request.path_parts["name"], request.path_parts.get("version", "")


def _tensor_metadata(header: Header) -> dict[str, Any]:
    return {"name": header.name, "datatype": header.datatype, "shape": header.shape}


def _json(content: dict[str, Any]) -> Reply:
    return Reply(msgspec.json.encode(content))
