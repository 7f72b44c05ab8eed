"""A gRPC server on loopback that answers as a test tells it to, for what a real daemon can't be made to do on cue."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import grpc

from sandtree import _proto as pb
from sandtree._wire import Rpc, duration


class StandIn:
    def __init__(self, credentials: grpc.ServerCredentials | None = None) -> None:
        self._server = grpc.server(ThreadPoolExecutor(16))
        if credentials:
            self.url = f"https://127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def serve(self, rpc: Rpc, handler: Callable, shape: str = "unary_unary") -> None:
        _, service, method = rpc.path.split("/")
        made = getattr(grpc, f"{shape}_rpc_method_handler")(
            handler, rpc.request.FromString, rpc.response.SerializeToString
        )
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: made})])

    def close(self) -> None:
        self._server.stop(None).wait()


def refuse(context: grpc.ServicerContext, reason: str, code: str, retry_after: float | None = None) -> NoReturn:
    details = [pb.ErrorInfo(reason=reason, domain="sandtree")]
    if retry_after is not None:
        details.append(pb.RetryInfo(retry_delay=duration(retry_after)))
    packed = [
        pb.Detail(type_url=f"type.googleapis.com/google.rpc.{one.DESCRIPTOR.name}", value=one.SerializeToString())
        for one in details
    ]
    context.set_trailing_metadata([("grpc-status-details-bin", pb.Status(details=packed).SerializeToString())])
    context.abort(grpc.StatusCode[code], reason.lower())
