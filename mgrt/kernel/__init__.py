"""What a kernel computes, in terms that every back end renders.

`scalar` is the expression language and `loops` the loop nest around it. `functions` holds the
mathematical functions, written in that language, so every device computes them the same way.
`routines` has the scans and sorts, which are sequential `procedures`. `normal_form`, `packing`,
`pieces` and `chains` turn nests into others that do the same, and `estimates` has the numbers that
schedules plan with. Indices are the `Expr`s of `mgrt._core.sizes`.
"""

from mgrt._core.sizes import Expr

Dim = int | Expr
Index = tuple[Dim, ...]
