"""A local group's roster, from its manifest and the settings that replace the manifest's."""

from collections.abc import Sequence

from msgspec.structs import replace

from tenure.election.keys import check_path
from tenure.election.records import DEFAULT_LEASE_MS, Declared, Member, Roster
from tenure.local.app import LocalApp
from tenure.local.manifest import Manifest
from tenure.local.ports import HOST, roster_by_name

DEFAULT_MEMBERS, MAX_MEMBERS = 3, 32
SHORTEST_LEASE, LONGEST_LEASE = 1.0, 300.0


def first_roster(manifest: Manifest, members: int | None, lease: float | None, elections: Sequence[str]) -> Roster:
    """With the members' programs running. Raises ValueError or TypeError."""
    if members is None:
        members = min(manifest.replicas or DEFAULT_MEMBERS, MAX_MEMBERS)
    if not 1 <= members <= MAX_MEMBERS:
        raise ValueError(f"a local group has 1 to {MAX_MEMBERS} members, not {members}")
    if (replication := manifest.spec.replication) and replication.copies > members:
        raise ValueError(f"replication.copies is {replication.copies}, above the number of members, {members}")
    if isinstance(lease, str):
        raise TypeError(f"lease must be a number of seconds, such as 2, not {lease!r}")
    if lease is not None and not SHORTEST_LEASE <= lease <= LONGEST_LEASE:
        raise ValueError(f"the lease must be from 1s to 5m, not {lease:g}s")
    if isinstance(elections, str):  # each letter would become an election
        raise TypeError(f"elections must be a list of names, such as [{elections!r}]")
    names = list(dict.fromkeys([*manifest.spec.election_names, *map(check_path, elections)]))
    if len({name.lower() for name in names}) < len(names):
        raise ValueError(f"two of the elections {', '.join(names)} differ only in letter case")

    lease_ms = manifest.spec.lease_ms(DEFAULT_LEASE_MS) if lease is None else round(lease * 1000)
    roster = roster_by_name(manifest.spec.applied_to(Roster(lease_ms=lease_ms, largest_lease_ms=lease_ms)))
    member_names, hooks = [f"member-{number}" for number in range(1, members + 1)], roster.hooks
    return replace(
        roster,
        members=tuple(
            Member(uid=name, name=name, address=HOST, probe_ready=bool(roster.probed_container))
            for name in member_names
        ),
        hooks=replace(hooks, keepers=tuple(member_names)) if hooks and hooks.copies else hooks,
        elections=(*roster.elections, *(Declared(name=name) for name in names[len(roster.elections) :])),
    )


def as_the_app_is(roster: Roster, app: LocalApp) -> Roster:
    """With each member's address and whether its programs run, as the operator reports them of a pod."""
    members = []
    for member in roster.members:
        runs = all(program.pid is not None for program in app.programs[member.name])
        state = {"containers_running": runs, "ready": runs, "probe_ready": runs and bool(roster.probed_container)}
        members.append(replace(member, address=app.addresses[member.name], **state))
    return replace(roster, members=tuple(members))
