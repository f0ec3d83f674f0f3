"""A small server at which processes meet, with or without MPI. It carries no tensors.

Ranks ask for a meeting by name. Once all are there, each gets the few bytes that rank 0 brought.
"""
