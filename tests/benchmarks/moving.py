"""`bench cache` with a replica on each of the lab's hosts, and the Pi as head."""

from agents.models.source import Hub
from agents.models.wanted import Wanted
from agents.settings import load_settings
from provision.local_store import local_store
from tests.benchmarks.common import sources
from tests.lab import always_on
from tests.lab.world import lab
from tests.support import SMOL

HOSTS = always_on.FALLING_BACK.partition("[models.")[0]

store = local_store(load_settings(), server=True)
with lab(store.build()) as world:
    for size, keys in sources().items():
        source = keys.get("source", SMOL)
        file = store.get(Wanted(Hub(source), keys.get("quantization", "Q8_0"))).path
        for host in (world.desktop, world.pi):
            world.sh(f"install -m 644 {file} {host.folder}/root/srv/{size}.gguf")
        world.provision(
            f'{HOSTS}[models.{size}]\nsource = "{source}"\nhost_path = "/srv/{size}.gguf"\n'
            'hosts = ["desktop", "pi"]\ncontext = 2304\n'
        )
        print(world.control("bnln bench cache --rounds 1 --json", timeout=1800).stdout, flush=True)
