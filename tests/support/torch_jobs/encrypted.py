"""A job under TLS whose ranks start its scheduler and servers."""

import os
import subprocess

import torch.distributed as dist

from ..build import COMMAND
from .common import groups, held_by_servers, total


def sum_and_look() -> tuple[float, int, str]:
    """A sum, how many keys the servers then hold, and what an observer without TLS is told."""
    with groups():
        ranks = total()
        command = [str(COMMAND), "status", "--scheduler", dist.group.WORLD._store.scheduler_address]
        plain = subprocess.run(command, env=os.environ | {"KVSCOPE_TLS": "0"}, capture_output=True, text=True)
        return ranks, held_by_servers()[0], plain.stderr
