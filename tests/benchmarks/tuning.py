"""`bnln tune` on one machine, and on a model that is split over a slow link in the lab."""

from agents.settings import load_settings
from provision.local_store import local_store
from tests.benchmarks.common import fresh_user
from tests.benchmarks.split import inventory, with_delay
from tests.lab.world import lab
from tests.support import SMOL

ROUND_TRIP_SECONDS = 0.02  # a poor Wi-Fi link

with fresh_user() as user:
    alone = user.inventory({"m": {"engine": "llama-server", "context": 1024}})
    print(user.run("tune", "--local", "--inventory", alone).stdout, flush=True)

with lab(local_store(load_settings(), server=True).build()) as world:
    world.provision(inventory(f"{SMOL}:Q8_0", "layers").replace("256", "1024"))

    def tune():
        print(world.control("bnln tune --rounds 2", timeout=1800).stdout)

    with_delay(world, tune, ROUND_TRIP_SECONDS)
