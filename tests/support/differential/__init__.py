"""Random programs over all the acc ops, lowered with dynamic sizes and compared with eager.

    python -m tests.support.differential --help

Where eager returns, a lowered program must agree or raise an `AccError`. Where eager raises, it
must raise too.

    table      how a statement is written, and which values it may be given
    forms      the statements that programs are made of
    drawing    from a seed to a program
    programs   a program, its `dynamic_shapes` and its calls
    fences     guard pages around all the memory that native code is given
    judging    running programs in a child process, and counting what happened
"""
