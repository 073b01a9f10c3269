"""Writing a model as a C library.

`library` writes the folder. The files in `runtime` go into it as they are, but for their prefix.
"""
