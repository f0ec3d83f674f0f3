# Written by hand, as a generated stub would import C structs.

KINDS: tuple[str, ...]

def failure(kind: int, problem: int) -> Exception: ...
