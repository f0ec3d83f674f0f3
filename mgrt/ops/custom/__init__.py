"""Operators that users define.

Each is a composite (`operators`). An elementwise one stands for its body. Any other has a shape
rule (`signatures`) and stands for one host call, of a Python function or of a kernel in a shared
library (`libraries`). `compiler.linking` turns a call of a CPU kernel into an ordinary step.
"""
