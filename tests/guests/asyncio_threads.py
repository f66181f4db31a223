"""An echo server and its clients under asyncio, with work handed to threads."""

import asyncio
import hashlib
import random
import time


def digest(data):
    time.sleep(random.random() / 500)
    return hashlib.sha256(data * 1000).hexdigest()


async def serve(reader, writer):
    while line := await reader.readline():
        writer.write(f"{await asyncio.to_thread(digest, line)}\n".encode())
    writer.close()


async def client(name, port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for _ in range(20):
        writer.write(f"{random.random()}\n".encode())
        print(name, time.monotonic_ns(), (await reader.readline())[:16])
    writer.write_eof()
    await reader.read()
    writer.close()


async def main():
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        await asyncio.gather(*(client(name, port) for name in "abcd"))


asyncio.run(main())
