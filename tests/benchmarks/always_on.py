"""The lab with the Pi as head: memory, a sleeping desktop, and models that take turns."""

import json
import time

from agents.settings import load_settings
from provision.local_store import local_store
from tests.benchmarks.common import megabytes, show
from tests.lab import always_on
from tests.lab.always_on import answer, desktop_state, result
from tests.lab.world import lab
from tests.support import eventually


def since(began):
    return round(time.perf_counter() - began, 1)


def memory(host):
    parts = {}
    for process in (p for p in host.processes() if p.uids().real == host.service_uid):
        words = [word.rpartition("/")[2] for word in process.cmdline()[:5]]
        name = " ".join(words[2:4]) if process.name() == "python" else process.name()
        parts[name] = parts.get(name, 0) + megabytes(process.memory_full_info().pss)
    return parts | {"all": sum(parts.values())}


with lab(local_store(load_settings(), server=True).build()) as world:
    world.provision(always_on.FALLING_BACK + "context = 2048\n")
    assert world.converse() == ["desktop", "pi"]
    show("the Pi, MB PSS", memory(world.pi))
    for nap in (0, 40):  # Ray gives a host up after half a minute
        with world.desktop_asleep() as woken:
            began = time.perf_counter()
            eventually(lambda: desktop_state(world) == "down")
            show("noticed after, s", since(began))
            time.sleep(nap)
            show("answered by, header, s", answer(world))
            assert woken(10)
        began = time.perf_counter()
        eventually(lambda: answer(world)[0] == "big", 300)
        show(f"from waking to the big model, after {nap} s more of sleep, s", since(began))

    world.provision(always_on.ON_DEMAND)
    with world.desktop.capped_at(world.desktop.anonymous_memory() + always_on.ROOM_FOR_TWO):
        began = time.perf_counter()
        failures = json.loads(world.pi.run(always_on.mixed_requests(200)).stdout)
    replicas = result(world, "http.get('/bnln/status?memory=false').json()['replicas']")
    show("200 mixed requests", {"s": since(began), "failures": failures})
    show("state and restarts", {r["model"]: (r["state"], r["restarts"]) for r in replicas})
    show("out-of-memory kills", world.desktop.out_of_memory_kills())
