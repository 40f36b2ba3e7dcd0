"""aiohttp on 8080 and grpcio on 8081. Each answer names the pod, and each request's name is logged as it arrives.

A request named `slow...` takes a second, and so does one named `stream...`, whose answer comes in parts.
"""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from aiohttp import web

POD = os.environ["POD"]
RUNS = os.open(f"/runs/{POD}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def log(name, token="-"):
    os.write(RUNS, f"{name} {token}\n".encode())


def call(name, _context):
    log(name.decode())
    if name.startswith(b"slow"):
        time.sleep(1)
    return POD.encode()


async def answer(request):
    name = request.path[1:]
    log(name, ",".join(request.headers.getall("Tenure-Token", ["none"])))
    await request.read()
    if name.startswith("websocket"):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            log(message.data)
            await socket.send_str(POD)
        return socket
    if name.startswith("stream"):
        await (stream := web.StreamResponse()).prepare(request)
        for _ in range(4):
            await stream.write(b" ")
            await asyncio.sleep(0.25)
        await stream.write(POD.encode())
        return stream
    if name.startswith("slow"):
        await asyncio.sleep(1)
    return web.Response(text=POD)


async def main():
    server = grpc.server(ThreadPoolExecutor(16))
    methods = {"Call": grpc.unary_unary_rpc_method_handler(call)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("App", methods)])
    server.add_insecure_port("0.0.0.0:8081")
    server.start()
    await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
    await web.TCPSite(runner, port=8080).start()
    await asyncio.Event().wait()


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
asyncio.run(main())
