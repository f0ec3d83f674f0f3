"""Fits a program's intermediates into a budget, by changing only the order of its steps.

A strategy gives an order in which a step may appear several times. Each time it writes new buffers,
and a reader takes the latest, so what is computed again need not be kept in between. The planner
then says what that order really takes, and `budget` searches for the cheapest one that fits.

`steps` is the way in, `schedule` the model, `hoisting` runs updates as soon as they are ready, and
`sublinear`, `eviction` and `swapping` are the strategies.
"""
