from mgrt._core.cuda.stream cimport Stream
from mgrt._core.node cimport CompNode, Launcher


cdef Launcher new_graph_launcher(CompNode node, Stream stream)
