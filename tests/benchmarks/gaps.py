"""The gaps between turns: five runs with the default models, and one with the 1.7B and the 360M."""

from tests.benchmarks.common import fresh_user, show, sources
from tests.support import LARGER

CONVERSE = ("bench", "converse", "--turns", 16)
PAIR = {"big": LARGER, "little": LARGER.replace("1.7B", "360M")}

with fresh_user() as user:
    if "135m" in sources():
        for run in range(5):
            show(f"run {run + 1}", user.json(*CONVERSE))
    if "1_7b" in sources():
        pair = {n: {"source": s, "quantization": None, "threads": 1} for n, s in PAIR.items()}
        larger = ("--local", "--inventory", user.inventory(pair))
        show("1.7B and 360M", user.json(*CONVERSE, "--max-tokens", 60, *larger))
