import pytest

from ghostgraft import InputError
from ghostgraft.workers.cluster.resources import Node, fit_slots


@pytest.mark.parametrize(
    ("cpus", "gpus", "expected"),
    [
        (1, None, (3, 1, 1)),
        (1, 0, (16, 1, 0)),
        (5, 0, (3, 5, 0)),
        (1, 0.4, (6, 1, 0.4)),
        (1, 0.1, (10, 1, 0.1)),
    ],
)
def test_slots_fill_the_cluster(cpus, gpus, expected):
    nodes = [Node(8, 2), Node(2, 1), Node(10, 0)]
    slots = fit_slots(nodes, cpus, gpus, limit=16)
    assert (slots.get_capacity(nodes), slots.cpus, slots.gpus) == expected


def test_a_slot_that_fits_on_no_single_node_is_rejected():
    with pytest.raises(InputError, match="4 CPUs and 1 GPUs, and no node"):
        fit_slots([Node(8, 0), Node(2, 1)], 4, 1, limit=16)
