"""Stock HTTP, WebSocket and gRPC servers for each member, and stock clients that send to them without pause."""

import asyncio
import itertools
import os
import re
import signal
import subprocess
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

import grpc
import urllib3
from aiohttp import web

from tenure.agent.traffic import TrafficThread
from tests.support.waiting import wait_for

WEB_APP, GRPC_APP, WEB_GATE, GRPC_GATE = range(21021, 21025)
GATES = [
    {"name": "web", "port": WEB_GATE, "targetPort": WEB_APP, "appProtocol": "http"},
    {"name": "grpc", "port": GRPC_GATE, "targetPort": GRPC_APP, "appProtocol": "grpc"},
]
_numbers = itertools.count()


class WebApps:
    """Every answer names its member. One named `slow...` ends once `finish` is set, and `events...` never does.

    It also stands in for a Service: each new connection to `service` goes to the agent that `routed_to` names.
    """

    def __init__(self, agents):
        self.runs = Counter()  # by the request's name
        self.tokens = defaultdict(set)  # the members that saw each value of Tenure-Token
        self.finish = threading.Event()
        self.routed_to = agents[0]
        self.service = agents[0].address.rpartition(".")[0] + ".100"
        self._agents = agents

    @contextmanager
    def running(self):
        servers = AsyncExitStack()
        with ExitStack() as stack:
            loop = stack.enter_context(TrafficThread()).loop
            stack.callback(lambda: asyncio.run_coroutine_threadsafe(servers.aclose(), loop).result())
            asyncio.run_coroutine_threadsafe(self._serve_web(servers), loop).result()
            for agent in self._agents:
                stack.callback(self._serve_grpc(agent).stop, 0)
            stack.callback(self.finish.set)
            yield self

    def _serve_grpc(self, agent):
        def call(name, context):
            self.runs[name.decode()] += 1
            if name.startswith(b"slow"):
                self.finish.wait()
            return agent.name.encode()

        server = grpc.server(ThreadPoolExecutor(8))
        methods = {"Call": grpc.unary_unary_rpc_method_handler(call)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("App", methods)])
        server.add_insecure_port(f"{agent.address}:{GRPC_APP}")
        server.start()
        return server

    async def _serve_web(self, servers):
        for agent in self._agents:
            runner = web.ServerRunner(
                web.Server(lambda request, a=agent: self._answer(a.name, request)), shutdown_timeout=0.1
            )
            await runner.setup()
            servers.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, agent.address, WEB_APP).start()
        for port in (WEB_GATE, GRPC_GATE):
            servers.callback((await asyncio.start_server(self._relay, self.service, port)).close)

    async def _answer(self, member, request):
        name, token = request.path[1:], ",".join(request.headers.getall("Tenure-Token", ()))
        self.runs[name] += bool(name)
        self.tokens[token].add(member)
        if name.startswith("socket"):
            await (socket := web.WebSocketResponse()).prepare(request)
            async for _ in socket:
                await socket.send_str(member)
            return socket
        body = await request.content.read()
        if not name.startswith(("slow", "events")):
            return web.Response(text=f"{member} {token} {len(body)}")
        answer = web.StreamResponse(headers={"Content-Type": "text/event-stream"} if "events" in name else {})
        if "stream" in name:
            await answer.prepare(request)
            await answer.write(b"\n")
        if "events" in name:
            await asyncio.Event().wait()
        await asyncio.to_thread(self.finish.wait)
        with suppress(ConnectionError):
            await answer.prepare(request)
            await answer.write(member.encode())
        return answer

    async def _relay(self, from_client, to_client):
        async def copy(reader, writer):
            with suppress(OSError, RuntimeError):
                while data := await reader.read(65536):
                    writer.write(data)
                writer.write_eof()
                return
            writer.close()

        port = to_client.get_extra_info("sockname")[1]
        from_gate, to_gate = await asyncio.open_connection(self.routed_to.address, port)
        await asyncio.gather(copy(from_client, to_gate), copy(from_gate, to_client))
        to_gate.close()
        to_client.close()


def unique(name):
    return f"{name}-{next(_numbers)}"


def http_pool(address):
    return urllib3.HTTPConnectionPool(address, WEB_GATE, maxsize=2, retries=False, timeout=30)


@contextmanager
def grpc_caller(address):
    """A channel with no retry policy, so it never repeats a call that a server may have seen.

    With FULL it does not even send again what it has not sent. That needs a client which is not starved of CPU.
    """
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    options.append(("grpc.enable_retries", int(not os.environ.get("FULL"))))
    with grpc.insecure_channel(f"{address}:{GRPC_GATE}", options) as channel:
        yield lambda name: channel.unary_unary("/App/Call")(name.encode(), timeout=30).decode()


class Load:
    """wrk, a urllib3 pool and a grpcio channel, with no retry policy. `failures` is complete after the `with` block."""

    def __init__(self, address):
        self.failures, self.answers, self.latest = [], Counter(), {}
        self.tokens = set()  # pairs of a member and the token that it saw
        self._address, self._stop = address, threading.Event()

    def reaches(self, agent):
        self.latest.clear()
        wanted = {"urllib3": agent.name, "grpcio": agent.name}
        wait_for(lambda: self.latest == wanted or self.failures, f"the clients to reach {agent.name}")

    def __enter__(self):
        with ExitStack() as stack:
            pool, call = stack.enter_context(http_pool(self._address)), stack.enter_context(grpc_caller(self._address))

            def post(name):
                answer = pool.request("POST", f"/{name}", body=b"hello", headers={"Tenure-Token": "999"})
                member, token, size = answer.data.decode().split()
                assert (answer.status, size) == (200, "5")
                self.tokens.add((member, token))
                return member

            command = ["wrk", "-t1", "-c4", "-d600s", "--timeout", "60s", f"http://{self._address}:{WEB_GATE}/"]
            stack.callback(self._stop_wrk, subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            for client in [("urllib3", post), ("grpcio", call)] * 2:
                (thread := threading.Thread(target=self._send, args=client)).start()
                stack.callback(thread.join)
                stack.callback(self._stop.set)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self._close()

    def _send(self, client, ask):
        while not self._stop.is_set() and len(self.failures) < 100:
            try:
                self.latest[client] = ask(unique(client))
                self.answers[client] += 1
            except Exception as error:
                self.failures.append(f"{client}: {error!r}")

    def _stop_wrk(self, wrk):
        wrk.send_signal(signal.SIGINT)
        report = wrk.communicate()[0]
        self.failures += re.findall(r"Socket errors.*|Non-2xx.*", report)
        self.answers["wrk"] = int(re.search(r"(\d+) requests in", report)[1])
