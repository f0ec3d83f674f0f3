"""Saved executables: safetensors files with graphs as JSON, and no code.

An executable is a function that is traced again for new sizes, and a file cannot hold a function.
So `coverage` traces it with every size open, once for each way that its sizes can lead it. Then
`encoding` writes those graphs as JSON, and `container` puts that beside their arrays. Loading goes
back through `decoding`, to a function that replays whichever graph suits its arguments.
Anyone can write a file, so `checking` holds each operator to its `schema` and `preconditions`.
"""
