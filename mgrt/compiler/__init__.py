"""The compiler: from a traced graph to a program of kernels.

`program.compile_graph` is the pipeline, and reads from top to bottom:

1. `flow` copies the graph into one list of nodes, with composites and branches laid flat.
   `speculation` picks the branches that become selects.
   `exchanges` packs all-reduces, and moves those of gradients into the backward pass.
2. `simplifying` computes what depends on constants alone (`folding`), applies `rewrites`, and moves
   work out of loops (`invariants`).
3. `spanning` gives each node its device, and `cuts` finds the loops and host calls between kernels.
   `placements` says where the inputs, the results and those of branches are.
4. `fusion` decides which nodes are stored, and which kernel computes each of the others.
5. `lowering` builds a loop nest for each kernel, and chooses the layout of what it stores.
   `updates` turns new values of written inputs back into stores in place.
6. `launches` has the back end prepare the nests, and join some of them (`chaining`).
   `checks` keeps them from writing live state once a check has failed.
7. `building` has it render them, and `cache` keeps the machine code.
8. `memory` repeats or swaps steps until the program fits its budget.
9. `linking` turns collectives and the operators of libraries into kernels.
"""

from mgrt.compiler.flow import Traced
from mgrt.compiler.program import compile_graph

__all__ = ["Traced", "compile_graph"]
