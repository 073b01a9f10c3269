"""Damage a saved file in seeded ways, and load it.

    python -m tests.support.mutations FILE COUNT

A change to its bytes must load to the same model, or be refused. A change to its graph with the
checksums made right again may be another model, but must still not crash or fail untyped. The
run fails unless some files load and some are refused: either way, half of it checked nothing.
"""

import faulthandler
import hashlib
import json
import random
import resource
import sys
import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import torch

from acc.errors import AccError
from lowering import load

ARGS, KWARGS = (torch.tensor([[1, 2, 3], [4, 0, 0]]),), {"mask": torch.ones(2, 3, dtype=torch.bool)}
VALUES = [None, -1, 0, 1, 3, 2**40, 1e300, "", "os.system", "__import__('os')", [], {}, True, [[]]]
MORE_MEMORY, SECONDS = 2 << 30, 30


def damage_bytes(source, target, chance):
    data = bytearray(source.read_bytes())
    at = chance.choice([chance.randrange(len(data)), len(data) - 1 - chance.randrange(600)])
    length = chance.choice([1, 1, 4, 200])
    data[at : at + chance.choice([0, length, length, len(data)])] = chance.randbytes(
        chance.choice([0, length])
    )
    target.write_bytes(data)


def forge_graph(source, target, chance):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    graph, places = json.loads(members["graph.json"]), []

    def collect(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                collect(holder[key])

    collect(graph)
    holder, key = chance.choice(places)
    holder[key] = chance.choice(VALUES)
    members["graph.json"] = json.dumps(graph).encode()
    manifest = json.loads(members["manifest.json"])
    manifest["sha256"]["graph.json"] = hashlib.sha256(members["graph.json"]).hexdigest()
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


def verdict(target, expected, load):
    try:
        loaded = load(target)
    except AccError:
        return "refused"
    if expected is not None:
        torch.testing.assert_close(tuple(loaded(*ARGS, **KWARGS)), tuple(expected), rtol=0, atol=0)
        return "the same"
    try:
        loaded(*ARGS, **KWARGS)
    except AccError:
        return "another model, which refuses the call"
    return "another model"


def run(source, count, load=load):
    expected, verdicts = load(source)(*ARGS, **KWARGS), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(count):
            target, is_forged = Path(folder, f"{seed}.acc"), seed % 2
            (forge_graph if is_forged else damage_bytes)(source, target, random.Random(seed))
            faulthandler.dump_traceback_later(SECONDS, exit=True, file=sys.__stderr__)
            try:
                verdicts[verdict(target, None if is_forged else expected, load)] += 1
            except Exception as error:
                raise AssertionError(f"the file of seed {seed} gave {error!r}") from error
            finally:
                faulthandler.cancel_dump_traceback_later()
    missing = {"refused", "the same", "another model"} - verdicts.keys()
    assert not missing, f"no file was {' or '.join(sorted(missing))}"
    return verdicts


def main(source, count):
    load(source)(*ARGS, **KWARGS)  # so that what a first build maps is not counted
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MORE_MEMORY,) * 2)
    print(", ".join(f"{number} {name}" for name, number in run(source, count).items()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), int(sys.argv[2]))
