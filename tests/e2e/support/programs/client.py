"""Sends HTTP requests at a steady rate, never retries, and prints one JSON line for each.

"{sent}" in the path stands for the time of sending, and "{name}" for a name that no other request has.
It ends when its input closes or its time is up, once the requests under way are over.
"""

import asyncio
import itertools
import json
import os
import random
import sys
import time
import weakref

MAX_UNDER_WAY = 2000
plan = json.loads(sys.argv[1])
REQUEST = f"GET {plan['path']} HTTP/1.1\r\nHost: app\r\n\r\n"
numbers = itertools.count()
under_way = set()
told_to_close = weakref.WeakSet()  # only these are replaced in silence: a reset must show as a failure


def report(target, sent, connection, pod=None, error=None):
    entry = {"target": target, "sent": sent, "time": time.time(), "connection": connection, "pod": pod, "error": error}
    print(json.dumps(entry), flush=True)


async def http(reader, writer, sent):
    writer.write(REQUEST.replace("{sent}", repr(sent)).replace("{name}", os.urandom(8).hex()).encode())
    # The test app sends one header, Content-Length. A gate that parses HTTP may add another after it.
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(head.replace(b"Connection: close", b"").split()[-1]))
    if b"Connection: close" in head:
        writer.close()
        told_to_close.add(writer)
    return body


class Connection:
    def __init__(self, target):
        self.target, self.writer, self.number = target, None, None

    async def ask(self):
        sent = time.time()
        try:
            async with asyncio.timeout(plan["timeout"]):
                if not self.writer or self.writer in told_to_close:
                    self.number = next(numbers)
                    self.reader, self.writer = await asyncio.open_connection(*plan["targets"][self.target])
                body = await http(self.reader, self.writer, sent)
            report(self.target, sent, self.number, pod=body.decode().strip())
        except (OSError, EOFError, ValueError) as error:
            report(self.target, sent, self.number, error=type(error).__name__)
            self.close()

    def close(self):
        if self.writer:
            self.writer.close()
        self.writer = None


async def ask_once(target):
    connection = Connection(target)
    await connection.ask()
    connection.close()


async def send(target, stop):
    kept = Connection(target)
    due = time.monotonic() + random.random() * plan["interval"]
    while not stop.is_set():
        await asyncio.sleep(due - time.monotonic())
        due = max(due + plan["interval"], time.monotonic())
        if plan["keep_alive"]:
            await kept.ask()
        elif len(under_way) >= MAX_UNDER_WAY:
            report(target, time.time(), None, error="TooManyUnderWay")
        else:
            task = asyncio.create_task(ask_once(target))
            under_way.add(task)
            task.add_done_callback(under_way.discard)


async def main():
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.call_later(plan["seconds"], stop.set)
    loop.add_reader(0, lambda: os.read(0, 1) or (loop.remove_reader(0), stop.set()))
    await asyncio.gather(*(send(target, stop) for target in plan["targets"]))
    await asyncio.gather(*under_way)


asyncio.run(main())
