import argparse
import sys

from tests.support.differential.judging import Tally, tallies

_REPORT_EVERY = 500


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with eager.")
    parser.add_argument("backend")
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 0:1000, or 17")
    parser.add_argument("--refusals", action="store_true", help="also print each refusal")
    options = parser.parse_args()
    seeds, total = [seed for span in options.seeds for seed in span], Tally()
    for seed, tally in zip(seeds, tallies(seeds, options.backend), strict=True):
        total += tally
        for failure in tally.failures.values():
            print(f"\nseed {seed} failed:\n{failure}\n", flush=True)
        for _, error in dict.fromkeys(tally.refusals) if options.refusals else ():
            print(f"seed {seed} refused: {error}", flush=True)
        if total.programs % _REPORT_EVERY == 0 or total.programs == len(seeds):
            print(f"up to seed {seed}: {total}", flush=True)
    return int(bool(total.failures))


sys.exit(main())
