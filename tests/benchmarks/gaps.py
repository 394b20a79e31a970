"""The gaps between turns: five runs with the default models, and one with the 1.7B and the 360M."""

from tests.benchmarks.common import fresh_user, show
from tests.support import LARGER

turns = ("--turns", 16)
with fresh_user() as user:
    for run in range(5):
        show(f"run {run + 1}", user.json("bench", "converse", *turns))
    sources = {"big": LARGER, "little": LARGER.replace("1.7B", "360M")}
    pair = {n: {"source": s, "quantization": None, "threads": 1} for n, s in sources.items()}
    larger = ("--local", "--inventory", user.inventory(pair))
    show("1.7B and 360M", user.json("bench", "converse", *turns, "--max-tokens", 60, *larger))
