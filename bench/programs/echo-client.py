"""Sends messages to the echo server over eight connections at once, and checks what comes back."""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor


def connect() -> socket.socket:
    while True:
        try:
            return socket.create_connection(("127.0.0.1", 7007))
        except ConnectionRefusedError:
            time.sleep(0.01)


def count_echoes(seed: int) -> int:
    source, echoes = random.Random(seed), 0
    with connect() as server, server.makefile("rb") as replies:
        for _ in range(500):
            message = source.randbytes(source.randint(1, 2000))
            server.sendall(message)
            echoes += replies.read(len(message)) == message
    return echoes


with ThreadPoolExecutor(8) as pool:
    print(list(pool.map(count_echoes, range(8))))
