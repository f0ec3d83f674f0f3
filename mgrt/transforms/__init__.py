"""From Python functions to graphs.

`tracing` runs a function on Vars and hands the graph to the compiler; every Executable comes
through it. `compiled` is `mgrt.compile`, which relies on `captures` for the arrays that a function
uses and on `staleness` to keep a trace true. `explicit` is `mgrt.Graph`, which is compiled by
`replay`ing it, and which `evaluation` gives values to beforehand. `control`, `loops` and `host` are
branches, loops and callbacks. `differentiation` is `grad`: `pullbacks` traces the function, and
`backward` inserts its gradients. `files` saves and loads, and `describing`, `plans` and `reporting`
show graphs and programs to people.
"""
