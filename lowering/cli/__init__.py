"""The `acc` command.

main, commands    the commands and their options, with no torch so that --help is instant, and
                  what each one does
models, libraries           the model that a command line or a suite names
inputs, arrays, media       its calls: from shapes, from files of tensors, and from real data
dynamic                     the sizes that may vary
blame                       the user's line for a failure
suite, runner, worker       a regression run: the file, the processes, and one row
probes, expected, results   the calls that nobody asked for, eager's stored results, the verdict
"""
