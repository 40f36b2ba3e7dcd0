"""One group that asks as much of its store as it can, from a process of its own and for a short time.

    outcomes = await flood(address, credentials, keys, seconds=3, values=64, watches=5000)

Each keyword is one of `Flood`'s loads, with its size. The result counts the outcomes, and a refusal under its message.
"""

import asyncio
import itertools
import json
import logging
import os
import sys
from collections import Counter
from contextlib import aclosing, suppress
from pathlib import Path

import uvloop

from tenure.agent.api.data import MAX_VALUE_BYTES
from tenure.election.keys import Keys
from tenure.raft.core.machine import Txn
from tenure.raft.protocol import wire
from tenure.store.base import Refused, StoreError
from tenure.store.connect import connect
from tests.support.raft_network import Direct

CLIENTS = 8
OVERTIME = 20
LARGE_VALUE = bytes(wire.MAX_VALUE_BYTES)


async def flood(address, credentials, keys, seconds, until=(), **loads):
    """It goes on for up to OVERTIME more, until each text in `until` is part of an outcome."""
    arguments = json.dumps([address, str(credentials), keys.prefix, seconds, until, loads])
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, arguments, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        async with asyncio.timeout(seconds + OVERTIME + 60):
            return Counter(json.loads((await process.communicate())[0]))
    finally:
        with suppress(ProcessLookupError):
            process.kill()


class Flood:
    def __init__(self, address, credentials, keys):
        self.outcomes = Counter()
        self._address, self._credentials, self._keys = address, credentials, keys
        self._nodes = address.removeprefix("raft://").split(",")
        self._stores = [connect(address, credentials) for _ in range(CLIENTS)]

    async def run(self, seconds, until, loads):
        await asyncio.gather(*(store.get(self._keys.roster, timeout=30) for store in self._stores))
        tasks = [asyncio.create_task(getattr(self, load)(n)) for load, size in loads.items() for n in range(size)]
        for period in (seconds, *[1] * OVERTIME):
            for ended in (await asyncio.wait(tasks, timeout=period, return_when=asyncio.FIRST_EXCEPTION))[0]:
                ended.result()
            if all(text in str(self.outcomes) for text in until):
                return

    async def _write(self, number, key, value):
        try:
            self.outcomes[type(await self._stores[number % CLIENTS].txn({}, {key: value})).__name__] += 1
        except Refused as error:
            self.outcomes[f"{type(error).__name__}: {error}"] += 1
            await asyncio.sleep(0.001)

    async def values(self, number):
        """A writer of large values. Together the writers use more keys than there is room for."""
        for turn in itertools.count():
            await self._write(number, self._keys.data(str((number + 7 * turn) % 100)), LARGE_VALUE)

    async def agent_values(self, number):
        """The same with the largest value that an agent's API takes. An agent has four such writers."""
        for turn in itertools.count():
            await self._write(number, self._keys.data(str((number + 7 * turn) % 400)), bytes(MAX_VALUE_BYTES))

    async def renewals(self, number):
        """A writer whose writes look like lease renewals."""
        while True:
            await self._write(number, self._keys.record(f"flood-{number}"), bytes(1500))

    async def watches(self, number):
        """A watch on a key that the other loads keep changing."""
        key = self._keys.data("0") if number % 2 else self._keys.record("flood-0")
        async with aclosing(self._stores[number % CLIENTS].watch(key)) as states:
            async for _ in states:
                self.outcomes["news"] += 1

    async def connections(self, _):
        """A client that connects, reads once and leaves, over and over."""
        while True:
            store = connect(self._address, self._credentials)
            with suppress(StoreError):
                await store.get(self._keys.roster)
                self.outcomes["connected"] += 1
            await store.close()

    async def idlers(self, number):
        """Raft only: a connection that stays open, and is made again at once if the node refuses it."""
        while True:
            with suppress(OSError):
                async with Direct(self._nodes[number % len(self._nodes)], self._credentials) as direct:
                    if isinstance(direct.greeting, wire.Failed):
                        self.outcomes[direct.greeting.reason] += 1
                    await direct.receive()

    async def frames(self, number):
        """Raft only: a connection that sends without waiting for answers, and takes no notice of refusals."""
        nodes = self._nodes
        request, copies = [
            (wire.Propose(1, Txn({}, {self._keys.data("0"): LARGE_VALUE}, [])), 1),
            (wire.Propose(1, Txn({}, {self._keys.record("flood-0"): b""}, [])), 2000),
            (wire.List(1, self._keys.prefix, ""), 2000),
            (wire.Get(1, "another/group/uid/roster"), 2000),
        ][number // len(nodes) % 4]
        batch = wire.encode(request) * copies

        async def discard_answers(reader):
            with suppress(OSError):
                while await reader.read(1 << 20):
                    pass

        while True:
            with suppress(OSError):
                async with Direct(nodes[number % len(nodes)], self._credentials) as direct:
                    if isinstance(direct.greeting, wire.Failed):
                        self.outcomes[direct.greeting.reason] += 1
                        continue
                    reading = asyncio.create_task(discard_answers(direct.reader))
                    while not reading.done():
                        direct.writer.write(batch)
                        await direct.writer.drain()
                        await asyncio.sleep(0)


async def _main(address, credentials, prefix, seconds, until, loads):
    logging.disable()  # refusals are expected
    running = Flood(address, Path(credentials), Keys(prefix))
    await running.run(seconds, until, loads)
    print(json.dumps(running.outcomes), flush=True)
    os._exit(0)  # closing thousands of watches in order would prolong the flood


if __name__ == "__main__":
    uvloop.run(_main(*json.loads(sys.argv[1])))
