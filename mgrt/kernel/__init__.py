"""What a kernel computes, in terms that every back end renders.

`scalar` is the expression language and `loops` the loop nest around it. `functions` holds the
mathematical functions, written in that language, so every device computes them the same way.
Indices are the `Expr`s of `mgrt._core.sizes`.
"""

from mgrt._core.sizes import Expr

Dim = int | Expr
Index = tuple[Dim, ...]
