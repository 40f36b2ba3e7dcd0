"""A model of a server that replicates a log from a primary to its followers, and of that server's hooks."""

from dataclasses import dataclass, field


class Refusal(Exception):
    """A hook fails."""


@dataclass
class Disk:
    log: list = field(default_factory=list)  # of (epoch, value); a promotion's own entry has the value None
    whole: bool = False  # false while it is new, wiped or half copied

    @property
    def epoch(self):
        return self.log[-1][0] if self.log else 0

    def values(self):
        return {value for _, value in self.log}

    def wipe(self):
        self.log, self.whole = [], False


class Server:
    """One start of the server. `find(address)` gives another, or None if this one cannot reach it."""

    def __init__(self, disk, find):
        self.disk = disk
        self.find = find
        self.primary = False
        self.source = None  # the address that it replicates from
        self.newest_token = 0

    def run_hook(self, name, token, leader_address):
        """Returns the hook's output. Raises Refusal."""
        if name != "position":
            self.admit(token)
        return getattr(self, name)(token, leader_address) or ""

    def admit(self, token):
        if token < self.newest_token:
            raise Refusal(f"token {token} is older than {self.newest_token}")
        self.newest_token = token

    def position(self, *_):
        return f"{self.disk.epoch} {len(self.disk.log)}" if self.disk.whole else "empty"

    def promote(self, token, _address):
        if token <= self.disk.epoch:
            raise Refusal(f"token {token} is not above the epoch {self.disk.epoch}")
        if not self.disk.whole:
            self.disk.log, self.disk.whole = [], True
        self.primary, self.source = True, None
        self.disk.log.append((token, None))

    def follow(self, _token, address):
        if (leader := self.find(address)) is None:
            raise Refusal(f"cannot connect to {address}")
        self.check_leader(leader)
        self.primary, self.source = False, address
        if not self._continues(leader):
            self.disk.wipe()

    def check_leader(self, leader):
        if not leader.primary:
            raise Refusal("the leader is not a primary")

    def demote(self, *_):
        self.primary, self.source = False, None

    def append(self, value):
        """Returns the entry, or None if this server is read-only."""
        if self.primary:
            self.disk.log.append(entry := (self.disk.epoch, value))
            return len(self.disk.log) - 1, entry

    def holds(self, index, entry):
        return self.disk.whole and self.disk.log[index : index + 1] == [entry]

    def replicate(self):
        """Takes all that its source has. A log that has diverged from a primary's is dropped, and copied afresh."""
        if (source := self.source and self.find(self.source)) is None or not source.disk.whole:
            return
        if self._continues(source):
            if self.disk.whole or source.primary:
                self.disk.log, self.disk.whole = list(source.disk.log), True
        elif source.primary:
            self.disk.wipe()

    def _continues(self, source):
        return not self.disk.log or source.holds(len(self.disk.log) - 1, self.disk.log[-1])
