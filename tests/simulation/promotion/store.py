"""A store that keeps only the contract of `tenure.store.base`: reads may be stale, watches late and replies lost."""

import asyncio
import itertools

from tenure.store.base import DEFAULT_TIMEOUT, Committed, Conflict, Entry, StoreUnavailable, Unknown


class Data:
    """The store's true contents."""

    def __init__(self, world):
        self.world = world
        self.entries = {}
        self.latency, self.loss, self.watch_lag = 0.002, 0.0, 0.002
        self.watchers = {}  # the events of each key's watches
        self._versions = itertools.count(1)

    def commit(self, checks, puts, deletes=()):
        for key, version in checks.items():
            if (self.entries[key].version if key in self.entries else None) != version:
                return Conflict()
        for key, value in puts.items():
            self.entries[key] = Entry(key, value, str(next(self._versions)))
        for key in deletes:
            self.entries.pop(key, None)
        self._notify([*puts, *deletes])
        return Committed({key: self.entries[key].version for key in puts})

    def restore(self, values):
        """Replaces everything. Versions never repeat."""
        self.commit({}, values, [key for key in self.entries if key not in values])

    def _notify(self, keys):
        for key in keys:
            for process, event in self.watchers.get(key, {}).values():
                self.world.after(self.world.span(0.0005, self.watch_lag), process.step, event.set)


class Client:
    """One agent's connection. Its machine says whether it is `cut_off`, and may pin its reads to `stale_entries`."""

    linearizable_reads = False
    latches = None

    def __init__(self, machine, data):
        self._machine, self._data, self._world = machine, data, machine.world

    async def get(self, key, *, timeout=DEFAULT_TIMEOUT):
        return await self._ask(lambda: self._entries.get(key), timeout)

    async def list(self, folder, *, timeout=DEFAULT_TIMEOUT):
        return await self._ask(
            lambda: [e for key, e in sorted(self._entries.items()) if key.startswith(folder)], timeout
        )

    async def txn(self, checks, puts=(), deletes=(), *, timeout=DEFAULT_TIMEOUT):
        try:
            return await self._ask(lambda: self._data.commit(checks, dict(puts), deletes), timeout)
        except StoreUnavailable as error:
            return Unknown(str(error))

    async def watch(self, key):
        changed, last, watchers = asyncio.Event(), "nothing yet", self._data.watchers.setdefault(key, {})
        watchers[changed] = self._machine.process, changed
        try:
            await asyncio.sleep(self._delay())
            while True:
                while self._machine.cut_off or key in self._machine.deaf:
                    await asyncio.sleep(0.1)
                changed.clear()
                if (entry := self._entries.get(key)) != last:
                    yield (last := entry)
                elif self._machine.stale_entries is None:
                    await changed.wait()
                else:
                    await asyncio.sleep(0.1)
        finally:
            del watchers[changed]

    @property
    def _entries(self):
        return self._data.entries if self._machine.stale_entries is None else self._machine.stale_entries

    def _delay(self):
        return self._world.span(0.01, 3.0) if self._world.chance(self._data.loss) else self._data.latency / 2

    def _gets_through(self):
        return not self._machine.cut_off and not self._world.chance(self._data.loss)

    async def _ask(self, work, timeout):
        process, reply = self._machine.process, asyncio.get_running_loop().create_future()

        def arrive():
            result = work()
            if self._gets_through():
                self._world.after(self._delay(), process.step, lambda: reply.done() or reply.set_result(result))

        if process and self._gets_through():
            self._world.after(self._delay(), arrive)
        try:
            async with asyncio.timeout(timeout):
                return await reply
        except TimeoutError:
            raise StoreUnavailable("no answer in time") from None
