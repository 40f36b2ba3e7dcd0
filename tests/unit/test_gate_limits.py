"""What keeps traffic from using up the agent: its limits, the refusals under overload, and the watch on its thread."""

import asyncio
import logging
import socket
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import uvloop

from tenure.agent import traffic
from tenure.agent.gate import listeners, sockets
from tenure.agent.gate.app_dialer import AppDialer
from tenure.agent.gate.limits import MAX_LINKS, limits_for
from tenure.agent.gate.sockets import LARGEST_READ, Poller
from tenure.agent.settings import Settings
from tenure.common.logs import LogOnce
from tests.support.waiting import eventually

MIB = 2**20


def limits(memory_limit):
    return limits_for(Settings(group="g", member="m", store="", max_connections=400, memory_limit=memory_limit))


def test_only_a_small_memory_limit_lowers_the_other_limits():
    assert limits(512 * MIB) == limits(None)
    assert (limits(None).connections, limits(None).links) == (400, MAX_LINKS)
    assert (limits(64 * MIB).connections, limits(64 * MIB).links) == (44, 61)
    assert min(limits(MIB).connections, limits(MIB).links) > 0


@pytest.mark.parametrize(("memory_limit", "readers", "most"), [(512, 16_384, 100), (64, 1820, 12)])
def test_slow_readers_pin_little_memory_and_large_reads_return_after_them(memory_limit, readers, most):
    poller, pinned = Poller(limits(memory_limit * MIB).memory_share), 0
    with poller.epoll:
        for _ in range(readers):
            pinned += poller.read_size
            poller.count_stalled(1)
        assert pinned < most * MIB
        poller.count_stalled(-readers)
        assert poller.read_size == LARGEST_READ


@pytest.mark.parametrize("lasting", [False, True], ids=["a burst", "overload"])
async def test_connections_that_queued_too_long_are_refused_only_if_the_queue_does_not_clear(monkeypatch, lasting):
    monkeypatch.setattr(listeners, "OVERLOADED_AFTER", 0 if lasting else 60)
    monkeypatch.setattr(listeners, "LONGEST_QUEUEING", 0.05)
    admitted, refused = [], []
    with ExitStack() as stack:
        sock = stack.enter_context(*listeners.bind_gate_port("127.0.0.1", 0))
        clients = [stack.enter_context(socket.create_connection(sock.getsockname(), 10)) for _ in range(40)]
        await asyncio.sleep(0.1)
        log_once = LogOnce(logging.getLogger(__name__))
        admit, refuse = (lambda client: admitted.append(stack.enter_context(client))), (lambda: refused.append(1))
        stack.enter_context(closing(listeners.PortListener(sock, log_once, admit, refuse)))
        await eventually(lambda: len(admitted) + len(refused) == 40, "the queue to clear")
        assert len(admitted) == (listeners.ACCEPTS_PER_TURN if lasting else 40)
        if lasting:
            with pytest.raises(ConnectionResetError):
                clients[-1].recv(1)


async def test_the_app_is_still_reached_when_another_socket_has_taken_a_free_port():
    poller = Poller(1.0)
    dialer = AppDialer(poller, "127.0.0.1", socket.AF_INET)
    with poller.epoll, socket.create_server(("127.0.0.1", 0)) as app:

        def source_port():
            end = dialer.dial(SimpleNamespace(), app.getsockname()[1])
            sock, (_, port) = app.accept()
            end.reset()
            sock.close()
            return port

        first = source_port()
        assert source_port() == first
        with socket.create_server(("127.0.0.1", first)):
            assert source_port() != first


async def test_a_traffic_thread_that_has_stopped_keeps_its_member_from_leading_until_it_turns_again(monkeypatch):
    monkeypatch.setattr(traffic, "CHECK_PERIOD", 0.005)
    reasons, unblock = [], threading.Event()
    with traffic.TrafficThread() as thread:
        thread.call(unblock.wait)
        watch = asyncio.create_task(thread.watch(reasons.append))
        await eventually(lambda: reasons == [traffic.STALLED], "the stall to be noticed")
        unblock.set()
        await eventually(lambda: reasons[1:2] == [None], "the recovery to be noticed")
        watch.cancel()


class Recorder:
    """Owns a socket's end, and keeps what it is told."""

    waiting = True  # so that reads are small

    def __init__(self):
        self.data, self.cause = b"", None

    def received(self, end, data):
        self.data += data

    def lost(self, end, cause):
        self.cause = cause


def test_few_sockets_move_to_the_event_loop_and_there_they_pause_and_report_a_reset_as_before(monkeypatch):
    monkeypatch.setattr(sockets, "LONE_WAKEUPS", 1)
    monkeypatch.setattr(sockets, "MAX_ON_LOOP", 2)
    uvloop.run(move_pause_and_reset())  # the agent's own loop, which treats errors unlike asyncio's


async def move_pause_and_reset():
    poller, loop, peers, ends = Poller(1.0), asyncio.get_running_loop(), [], []
    with ExitStack() as stack:
        loop.add_reader(stack.enter_context(poller.epoll), poller.turn)
        stack.callback(loop.remove_reader, poller.epoll)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for _ in range(3):
            peers.append(stack.enter_context(socket.create_connection(listener.getsockname())))
            ends.append(end := sockets.SocketEnd(poller, listener.accept()[0], sockets.FIN_ON_CLOSE))
            stack.callback(end.reset)
            end.owner = Recorder()
            end.start()
            peers[-1].sendall(b"a")
            await eventually(lambda: ends[-1] in poller.on_loop, "the move")
        assert list(poller.on_loop) == ends[1:]

        evicted, paused, broken = (end.owner for end in ends)
        ends[1].set_reading(False)
        for peer in peers:
            peer.sendall(bytes(20_000))
        peers[2].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, sockets.RESET_ON_CLOSE)
        peers[2].close()
        await eventually(lambda: broken.cause and len(evicted.data) == 20_001, "the reset and the input")
        assert (len(broken.data), type(broken.cause), paused.data) == (20_001, ConnectionResetError, b"a")
        ends[1].set_reading(True)
        await eventually(lambda: len(paused.data) == 20_001, "the paused socket's input")
