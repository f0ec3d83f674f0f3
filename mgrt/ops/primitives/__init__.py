"""The primitives. Each is one record: a shape rule, and a scalar body or a decomposition.

They take their attributes in one normal form. The functions in `mgrt.ops` are the friendly face.
"""
