"""Atomicity, under pytest: a balance is read and then written, with no syscall between."""

import contextlib
import os
import threading
import time


class Account:
    def __init__(self) -> None:
        self.lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if "FIXED" in os.environ:
            self.lock = threading.Lock()
        self.balance = 0

    def checked(self, amount: int) -> int:
        return max(amount, 0)

    def deposit(self, amount: int, after: float) -> None:
        time.sleep(after)
        with self.lock:
            self.balance = self.balance + self.checked(amount)


def test_both_deposits_count() -> None:
    account = Account()
    threads = [threading.Thread(target=account.deposit, args=(1, it)) for it in (0.001, 0.01)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert account.balance == 2
