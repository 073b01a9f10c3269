"""The random programs under each C compiler, at each instruction set that this machine has.

python -m tests.support.compilers COUNT
"""

import itertools
import os
import shutil
import sys
import warnings

import torch

from tests.support import networks, random_graphs

VARIABLES = ("CC", "ACC_CPU_ISA")


def available():
    """Values for `VARIABLES`. "native" is the widest that there is."""
    has_two = torch.backends.cpu.get_cpu_capability() == "AVX512"
    sets = ["native", *["avx2"] * has_two, "portable4"]
    return list(itertools.product(filter(shutil.which, ("gcc", "clang")), sets))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, total = int(sys.argv[1]), 0
    for number, choice in enumerate(available()):
        os.environ.update(zip(VARIABLES, choice, strict=True))
        failures, seeds = 0, range(number * count, (number + 1) * count)
        for seed, programs in itertools.product(seeds, (random_graphs, networks)):
            try:
                programs.check(seed, "cpu")
            except AssertionError as failure:
                failures += 1
                print(failure)
        print(*choice, f"{2 * count - failures} agree, {failures} differ", flush=True)
        total += failures
    sys.exit(int(total > 0))
