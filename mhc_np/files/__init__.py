"""Reads and writes users' files. They are read lazily, checked first, and never unpickled.

Read `tensors` first. It has `StoredTensor`, a tensor that is read on demand, and `FileError`, which
is raised for any damaged file. `gguf` adds one more format, `documents` reads JSON, and `writing`
writes atomically, as `pictures` does for plots. An `origin` names a tensor and its file in error
messages.
"""
