"""The `acc` command.

main        the commands and their options; it imports no torch, so that --help is instant
commands    what each one does
models, inputs   the model and the tensors that a command line or a suite names
suite, runner, worker, results   regression runs: the file, the run, one row, and the verdict
"""
