"""Writes of shared data through real agents: many at once, at the limits, fenced, and after the group is gone."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tenure.agent.api import data, data_writer
from tenure.election.records import decode
from tests.support.apps import Group, on_both


def at_once(group, method, bodies):
    """The status of one request for each name, spread over the members."""

    def send(numbered):
        number, name = numbered
        return group.http(group.members[number % len(group.members)], method, f"/v1/data/{name}", bodies[name]).status

    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(send, enumerate(bodies)))


def stored(group):
    """The group's values by name, and the count that is kept of them."""
    folder = group._keys.data_count.removesuffix("@count")
    entries = group._call(group._store.list(folder, timeout=30))
    values = {entry.key.removeprefix(folder): entry.value for entry in entries}
    return values, decode(values.pop("@count"), data_writer.ValueCount).values


def put_with_header(group, member, token):
    with closing(http.client.HTTPConnection("127.0.0.1", group._agents.api_ports[member], timeout=90)) as connection:
        connection.request("PUT", "/v1/data/x", str(token), {"Tenure-Token": str(token)})
        response = connection.getresponse()
        return response.status, response.read().decode()


@on_both
def test_200_writes_at_once_all_succeed_and_the_tenure_holds(backend, monkeypatch):
    monkeypatch.setattr(data_writer, "START_WITHIN", 60)  # how fast the machine is does not matter here
    with Group(backend, lease=4) as group:
        leader, token = group.leader(), group.record().token
        names = [f"name-{number}" for number in range(200)]
        for size in (1, 64 * 1024):
            values = {name: bytes([number]) * size for number, name in enumerate(names)}
            assert at_once(group, "PUT", values) == [204] * 200
            assert stored(group) == (values, 200)
        assert at_once(group, "DELETE", dict.fromkeys(names)) == [204] * 200
        assert stored(group) == ({}, 0)
        assert group.ask(leader)["token"] == token


@on_both
def test_the_limit_on_values_holds_under_concurrent_writes(backend, monkeypatch):
    monkeypatch.setattr(data, "MAX_VALUES", 4)
    with Group(backend) as group:
        statuses = at_once(group, "PUT", dict.fromkeys(range(24), b""))
        assert sorted(statuses) == [204] * 4 + [429] * 20
        assert stored(group) == ({str(n): b"" for n, status in enumerate(statuses) if status == 204}, 4)
        kept = f"/v1/data/{statuses.index(204)}"
        assert group.http("member-1", "PUT", kept, b"x" * 65536).status == 204
        assert [group.http("member-1", "DELETE", kept).status for _ in range(2)] == [204, 204]
        assert [group.http("member-1", "PUT", f"/v1/data/{name}").status for name in "ab"] == [204, 429]


def test_a_token_in_the_header_fences_and_is_good_on_its_own_member_only():
    with Group() as group:
        old_leader, old = group.leader(), group.record().token
        assert put_with_header(group, old_leader, old) == (204, "")
        group.depose()
        new_leader, new = group.other(old_leader), group.record().token
        assert put_with_header(group, old_leader, old)[0] == 409
        status, message = put_with_header(group, old_leader, new)
        assert status == 409 and f"token {new} belongs to {new_leader}" in message
        assert stored(group) == ({"x": b"%d" % old}, 1)
        assert put_with_header(group, new_leader, new) == (204, "")


@on_both
def test_an_unfenced_write_is_refused_if_the_group_is_purged_before_or_while_it_is_made(backend, monkeypatch):
    commit = data_writer.DataWriter._commit

    async def purge_first(writer, *arguments):
        await writer._store.purge(group._keys.prefix, timeout=30)
        return await commit(writer, *arguments)

    with Group(backend, members=1) as group:
        group.configure(closed=True)
        closed = group.http("member-1", "PUT", "/v1/data/x")
        assert (closed.status, closed.body) == (503, {"error": "the group is being deleted"})
        group.configure(closed=False)
        monkeypatch.setattr(data_writer.DataWriter, "_commit", purge_first)
        for _ in ("while", "after"):
            gone = group.http("member-1", "PUT", "/v1/data/x")
            assert (gone.status, gone.body) == (503, {"error": "the group is not in the store"})
        assert group._call(group._store.list(group._keys.prefix + "data/", timeout=30)) == []
