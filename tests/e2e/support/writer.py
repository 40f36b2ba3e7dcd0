"""A client of PostgreSQL or Redis, which runs on a node. `writers.py` starts it.

"write" sends numbered rows on one kept connection to each database, and prints a JSON line for each. It never sends a
row twice, and ends when its input closes or its time is up. "read" prints the rows that each of some servers holds.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import socket
import sys
import time

import psycopg
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

FAILURES = (OSError, psycopg.Error, redis.RedisError)
READ_TIMEOUT = 10


class Postgres:
    def __init__(self, database, timeout):
        self._database, self._timeout, self._connection = database, timeout, None

    async def _execute(self, *statement):
        if not self._connection:
            host, port = self._database["address"]
            options = {"user": "postgres", "password": self._database["password"], "autocommit": True}
            async with asyncio.timeout(self._timeout):
                self._connection = await psycopg.AsyncConnection.connect(host=host, port=port, **options)
        # On a timeout psycopg would cancel the statement, and PostgreSQL reports a cancelled commit as a success.
        with socket.socket(fileno=os.dup(self._connection.fileno())) as link:
            alarm = asyncio.get_running_loop().call_later(self._timeout, _hang_up, link)
            try:
                return await self._connection.execute(*statement)
            finally:
                alarm.cancel()

    async def write(self, row):
        try:
            await self._execute("INSERT INTO numbers VALUES (%s)", [row])
        except psycopg.errors.UndefinedTable:
            await self._execute("CREATE TABLE IF NOT EXISTS numbers (n bigint PRIMARY KEY)")
            await self._execute("INSERT INTO numbers VALUES (%s)", [row])

    async def read(self):
        return [row for (row,) in await (await self._execute("SELECT n FROM numbers")).fetchall()]

    async def close(self):
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()


def _hang_up(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


class Redis:
    def __init__(self, database, timeout):
        self._database, self._timeout, self._client = database, timeout, None
        self._options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
        if sentinels := database["sentinels"]:
            self._sentinel = redis.asyncio.Sentinel(list(map(tuple, sentinels)), **self._options)

    async def _connected(self):
        if not self._client:
            database = self._database
            host, port = database["address"] or await self._sentinel.discover_master(database["master"])
            self._client = redis.asyncio.Redis(host=host, port=port, password=database["password"], **self._options)
        return self._client

    async def write(self, row):
        # WAIT speaks for the writes of its own connection, which a pipeline keeps.
        pipeline = (await self._connected()).pipeline(transaction=False)
        _, replicas = await pipeline.sadd("numbers", row).wait(1, int(1000 * self._timeout)).execute()
        if replicas < 1:
            raise TimeoutError("no replica has it")

    async def read(self):
        return list(map(int, await (await self._connected()).smembers("numbers")))

    async def close(self):
        client, self._client = self._client, None
        if client:
            await client.aclose()


CLIENTS = {"postgresql": Postgres, "redis": Redis}


async def write(name, database, plan, stop):
    client = CLIENTS[database["kind"]](database, plan["timeout"])
    for row in itertools.count(random.getrandbits(30) << 32):
        sent, error = time.time(), None
        try:
            await client.write(row)
        except FAILURES as failure:
            error = f"{type(failure).__name__}: {str(failure)[:100]}"
        print(json.dumps({"target": name, "row": row, "sent": sent, "time": time.time(), "error": error}), flush=True)
        if error or stop.is_set():
            await client.close()
        if stop.is_set():
            return
        await asyncio.sleep(sent + plan["interval"] - time.time())


async def write_all(plan):
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.call_later(plan["seconds"], stop.set)
    loop.add_reader(0, lambda: os.read(0, 1) or (loop.remove_reader(0), stop.set()))
    await asyncio.gather(*(write(name, database, plan, stop) for name, database in plan["databases"].items()))


async def read(database):
    client = CLIENTS[database["kind"]](database, READ_TIMEOUT)
    try:
        return await client.read()
    except FAILURES:
        return None
    finally:
        await client.close()


async def read_all(databases):
    print(json.dumps(await asyncio.gather(*map(read, databases))))


if __name__ == "__main__":
    asyncio.run({"write": write_all, "read": read_all}[sys.argv[1]](json.loads(sys.argv[2])))
