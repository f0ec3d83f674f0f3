"""Several processes: collectives on MPI and NCCL, and a rendezvous server for control data.

Every collective is one primitive. On a CPU node its native kernel calls the MPI library that mpi4py
has loaded. mpi4py, pyzmq and NCCL are loaded only when they are needed.
"""

from mgrt.dist.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from mgrt.dist.group import init, local_rank, rank, size
from mgrt.dist.rendezvous import Server, create_server, group_barrier

__all__ = [
    "Server",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "create_server",
    "gather",
    "group_barrier",
    "init",
    "local_rank",
    "rank",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "size",
]
