"""Run a benchmark as `./run python -m tests.benchmarks.NAME`. None of them is a test."""

import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import LARGER, User


@contextmanager
def fresh_user():
    with tempfile.TemporaryDirectory() as home:
        user = User(Path(home))
        user.timeout = None  # the 1.7B on slow cores outlasts a test's limit
        yield user


def show(what, figures):
    print(f"{what}: {json.dumps(figures)}", flush=True)


def sources():
    """The inventory's keys for each model that is measured. The command line may name fewer."""
    known = {"135m": {}, "1.7b": {"source": LARGER, "quantization": "Q4_K_M"}}
    return {size.replace(".", "_"): known[size] for size in sys.argv[1:] or known}


def megabytes(count):
    return round(count / 1e6)
