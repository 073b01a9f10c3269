"""The loop IR that the cpu and cuda backends share.

    expr        a scalar expression; index arithmetic simplifies as it is built
    arrays      what converters pass around: arrays defined element by element, or by a kernel
    views       arrays that rearrange others
    ops         each light acc op as an array
    fusion      which arrays are stored, and which are computed where they are read
    layout      where in memory the stored ones lie
    schedule    the steps that result: loop nests, and kernel calls with their epilogues
    nest        the loops of one step: split, ordered and merged
    overwriting the outputs that are computed in the memory of an input
    scopes      the loop in which each value is computed

A backend subclasses `loop_builder.LoopBuilder`, adds converters that `call` its heavy kernels, and
writes code for a `schedule.Schedule`.
"""
