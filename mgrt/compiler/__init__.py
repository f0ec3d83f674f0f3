"""The compiler: from a traced graph to a program of kernels.

`program.compile_graph` is the pipeline, and reads from top to bottom:

1. `flow` copies the graph into one list of nodes, with composites and branches laid flat.
2. `rewrites` folds constants and simplifies.
3. `fusion` decides which nodes are stored, and which kernel computes each of the others.
4. `lowering` builds a loop nest for each kernel, and chooses the layout of what it stores.
5. `updates` turns new values of written inputs back into stores in place.
6. The back end renders the nests, and `cache` keeps the machine code.
"""

from mgrt.compiler.flow import Traced
from mgrt.compiler.program import compile_graph

__all__ = ["Traced", "compile_graph"]
