"""A member that forwards checks the leader's certificate, as the leader checks that member's."""

import asyncio
import ssl
from contextlib import closing, suppress
from unittest import mock

import pytest

from tenure.agent.gate.core.frames import FrameKind
from tenure.agent.gate.link_pool import LinkPool
from tenure.agent.gate.sockets import Poller
from tenure.common import tls
from tenure.election.records import Holder
from tests.support.credentials import new_ca, write_credentials

OURS = f"{tls.GROUP}shop/billing/1/"


async def heard_by_leader(member, leader):
    """What the leader reads from a member that says HELLO as soon as it may, and why the link failed, if it did."""
    loop, poller = asyncio.get_running_loop(), Poller(1.0)
    heard, outcome = loop.create_future(), loop.create_future()

    async def listen(reader, writer):
        with closing(writer):
            data = b""
            with suppress(ssl.SSLError, ConnectionError):
                await writer.start_tls(tls.Credentials(leader).server())
                data = await reader.read(100)
            heard.set_result(data)

    def greet(link):
        link.send(FrameKind.HELLO, b"hello")
        outcome.set_result("")

    owner = mock.Mock(connected=greet, lost=lambda _, cause: outcome.done() or outcome.set_result(str(cause)))
    with poller.epoll, closing(poller):
        loop.add_reader(poller.epoll.fileno(), poller.turn)
        async with await asyncio.start_server(listen, "127.0.0.1", 0) as server, asyncio.timeout(30):
            port = server.sockets[0].getsockname()[1]
            holder = Holder(uid="a", name="a", nonce="n", address="127.0.0.1", forward_port=port)
            LinkPool(poller, tls.Credentials(member), OURS, 1).take(owner, holder, 0)
            result = await heard, await outcome
        loop.remove_reader(poller.epoll.fileno())
    return result


@pytest.mark.parametrize(
    ("same_ca", "identity", "failure"),
    [(True, OURS, ""), (True, f"{tls.GROUP}shop/mail/2/", "not of this group"), (False, OURS, "verify failed")],
    ids=["its own group", "another group", "another CA"],
)
def test_a_member_forwards_only_to_a_leader_of_its_own_group(tmp_path, same_ca, identity, failure):
    ca = new_ca()
    member = write_credentials(tmp_path / "member", ca, OURS)
    leader = write_credentials(tmp_path / "leader", ca if same_ca else new_ca(), identity)
    (leader / tls.CA_FILE).write_bytes(ca.cert)  # it would accept the member
    heard, cause = asyncio.run(heard_by_leader(member, leader))
    if failure:
        assert failure in cause and not heard
    else:
        assert heard.endswith(b"hello") and not cause
