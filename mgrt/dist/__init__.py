"""Several processes: collectives on MPI and NCCL, and a rendezvous server for control data.

Every collective is one primitive, which the compiler packs and links to native kernels: those of
`mpi` on a CPU node, and of `cuda.nccl` on a GPU node. `places` reads the environment, and `group`
joins the other processes. mpi4py, pyzmq and NCCL are loaded only when they are needed.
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
from mgrt.dist.rendezvous.client import group_barrier
from mgrt.dist.rendezvous.server import Server, create_server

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
