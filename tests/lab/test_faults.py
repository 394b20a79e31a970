"""A short run of faults, in a lab of its own because it shrinks the hosts' disks."""

import random

import pytest

from tests.lab import faults, image
from tests.lab.world import lab


@pytest.mark.long
@pytest.mark.skipif(bool(image.why_not()), reason=str(image.why_not()))
def test_the_cluster_heals_and_loses_nothing(llama):
    names = ["kill the engine", "freeze the actor", "kill the gateway", "fill the disks"]
    names += ["suspend the pi", "evict a model", "freeze the raylet"]
    with lab(llama) as world:
        world.provision(faults.INVENTORY)
        _, outcomes = faults.run(world, names, random.Random(1))
        for host in (world.desktop, world.pi):
            assert "timed out. Killing" not in host.run("journalctl --unit='bnln*'").stdout
    assert outcomes["whole"] > len(names)
    assert outcomes["turns"] > len(names)
