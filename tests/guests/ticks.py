"""Threads that race, and a timer that reads their counter, in a run with almost no syscall."""
import signal
import threading

total = 0
seen = []


def count(until):
    global total
    table = {}
    while len(seen) < until:
        total += 1
        table[total % 100] = str(total)


signal.signal(signal.SIGALRM, lambda *_: seen.append(total))
signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
count(8)
thread = threading.Thread(target=count, args=(16,))
thread.start()
count(16)
thread.join()
signal.setitimer(signal.ITIMER_REAL, 0)
print(seen)
