"""Runs a module of CPython's own tests, and prints each test's outcome.

Usage: cpython.py MODULE [PATTERN...]; tests whose ids match a pattern are left out.
"""

import fnmatch
import os
import sys
import unittest
from collections.abc import Iterator


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def main(module: str, *left_out: str) -> None:
    os.chdir("run")
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    found = flatten(unittest.defaultTestLoader.loadTestsFromName(f"test.{module}"))
    tests = [it for it in found if not any(fnmatch.fnmatch(it.id(), p) for p in left_out)]
    outcomes = {test.id(): "passed" for test in tests}
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    for outcome, cases in ("skipped", result.skipped), ("failed", result.failures + result.errors):
        outcomes.update((case.id(), outcome) for case, _ in cases)
    for name, outcome in outcomes.items():
        print(name, outcome, file=report, flush=True)
    if "passed" not in outcomes.values():
        sys.exit("no test passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
