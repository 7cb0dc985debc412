"""The example of DDP under the real `torchrun`, on two hosts."""

import os
import sys
from pathlib import Path

from support import hosts, jobs, torch_jobs
from support.peers import Child
from torch.distributed import run as torchrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "ddp.py"


def test_two_hosts_train_to_gloos_loss_with_no_setting(cleanup, capfd):
    def launch(network, node):
        torch_jobs.settle()
        hosts.enter(network["ab"[node]][0])
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"
        where = f"--nnodes 2 --node-rank {node} --master-addr {network['a'][1]} --master-port 29500"
        torchrun.main([*where.split(), "--no-python", sys.executable, str(EXAMPLE), "--small"])

    def supervise():
        network = jobs._build_network("ab")
        for child in [Child(launch, network, node) for node in range(2)]:
            child.finish(timeout=None)

    torch_jobs.in_child(cleanup, supervise)
    assert "checked" in capfd.readouterr().out
