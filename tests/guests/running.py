"""A program to attach to. It says "ready", runs until the file `stop` exists, and checks itself."""

import hashlib
import os
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor


def derive(secret):
    return hashlib.pbkdf2_hmac("sha256", secret, b"salt", 300)


with ThreadPoolExecutor(2) as pool:
    print("ready", flush=True)
    while not os.path.exists("stop"):
        secret = ssl.RAND_bytes(100_000)
        keys = pool.map(derive, [secret, secret])
        summed = subprocess.run(["sha256sum"], input=secret, stdout=subprocess.PIPE, check=True)
        assert summed.stdout.decode().startswith(hashlib.sha256(secret).hexdigest())
        assert next(keys) == next(keys)
        print(secret[:8].hex(), time.monotonic(), flush=True)
        time.sleep(0.01)
