"""A gRPC relay on loopback that can delay or drop the replies that pass through it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from vlnse_client import navigator_pb2 as wire
from vlnse_client.transport import NAVIGATE


@contextmanager
def relay(address, passes):
    """`passes(reply)` may take its time, and returns whether the reply gets through. Yields the address."""

    def navigate(requests, context):
        call = channel.stream_stream(NAVIGATE)(requests)
        context.add_callback(call.cancel)
        try:
            yield from (reply for reply in call if passes(wire.Reply.FromString(reply)))
        except grpc.RpcError:
            context.abort(call.code(), call.details())

    handler = grpc.method_handlers_generic_handler(
        "vlnse.v1.Navigator", {"Navigate": grpc.stream_stream_rpc_method_handler(navigate)}
    )
    with ThreadPoolExecutor(400) as pool, grpc.insecure_channel(address) as channel:
        server = grpc.server(pool, [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()
