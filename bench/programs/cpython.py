"""Runs a module of CPython's own tests, and prints each test's outcome."""

import gc
import os
import sys
import unittest
from collections.abc import Iterator


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def main(module: str) -> None:
    os.chdir("run")
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    tests = list(flatten(unittest.defaultTestLoader.loadTestsFromName(f"test.{module}")))
    outcomes = {test.id(): "passed" for test in tests}
    suite = unittest.TestSuite(tests)
    # Many tests collect garbage, which is quick if finished tests are freed and the rest skipped.
    tests.clear()
    gc.freeze()
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    for outcome, cases in ("skipped", result.skipped), ("failed", result.failures + result.errors):
        outcomes.update((case.id(), outcome) for case, _ in cases)
    for name, outcome in outcomes.items():
        print(name, outcome, file=report, flush=True)
    if "passed" not in outcomes.values():
        sys.exit("no test passed")


if __name__ == "__main__":
    main(sys.argv[1])
