"""Running programs in a child process, so that a crash is one more result, and counting."""

import collections
import faulthandler
import multiprocessing
import signal
import traceback
import warnings
from dataclasses import dataclass, field

import torch

from acc import agreement
from acc.errors import AccError, BuildError, PassError
from acc.ir.registry import OPS
from lowering import lower
from lowering.kit.fallback import FallbackWarning
from passes import Pass
from tests.support.differential.drawing import draw
from tests.support.differential.fences import fenced

_PROGRAMS_IN_A_CHILD = 2000  # it can never unload a built library
_CPU_SECONDS = 30  # for one program, past which it hangs
_OUR_FAULTS = (BuildError, PassError)  # typed errors, but not refusals


@dataclass
class Tally:
    programs: int = 0
    valid: int = 0  # calls that eager takes, with sizes in their declared ranges
    invalid: int = 0  # calls on which eager raises
    refusals: list = field(default_factory=list)  # (seed, error) for each valid call refused
    failures: dict = field(default_factory=dict)  # by seed: a wrong result, or a crash
    ops: collections.Counter = field(default_factory=collections.Counter)  # programs with each

    def __iadd__(self, other):
        for name, value in vars(other).items():
            mine = getattr(self, name)
            setattr(self, name, mine | value if name == "failures" else mine + value)
        return self

    @property
    def refused_share(self):
        return len(self.refusals) / max(self.valid, 1)

    def __str__(self):
        return (
            f"{self.programs} programs, {len(self.failures)} failed; {self.invalid} invalid calls; "
            f"{self.valid} valid calls, {len(self.refusals)} refused ({self.refused_share:.2%})"
        )


def _attempt(function, arguments):
    torch.manual_seed(0)
    try:
        return agreement.outcome(function, arguments, {})
    except Exception as error:
        return error


def _is_refusal(outcome):
    return isinstance(outcome, AccError) and not isinstance(outcome, _OUR_FAULTS)


def _problem(expected, actual, slack):
    if isinstance(expected, Exception):
        return None if isinstance(actual, Exception) else f"it returns; eager raises {expected!r}"
    if not isinstance(actual, Exception):
        return agreement.difference(expected, actual, slack=slack)
    if _is_refusal(actual):
        return None
    return "eager returns; it raises\n" + "".join(traceback.format_exception(actual, limit=-4))


def _lowered(program, backend, ops):
    """The module, or the error. Its sample is not verified, since that would hide wrong results."""

    def note_ops(module):
        ops.update(OPS[node.target].name for node in module.graph.nodes if node.target in OPS)
        return False

    def watch(manager):
        manager.insert(Pass("note_traced_ops", note_ops), before=manager.passes[0].name)
        manager.insert(Pass("note_optimized_ops", note_ops))

    options = {"backend": backend, "verify": False, "edit_passes": watch}
    try:
        shapes = program.dynamic_shapes()
        return lower(program.function(), program.arguments(0), dynamic_shapes=shapes, **options)
    except Exception as error:
        return error


def judge(seed, backend, announce=lambda stage: None):
    """`announce` is told what is about to run, in case it never returns."""
    announce("drawing it")
    program, tally, ops = draw(seed), Tally(programs=1), set()

    def stage(what, call):
        announce(text := f"{program.source}{program.describe(call)}\n{what}")
        return text

    eager = program.function()
    expected = [_attempt(eager, program.arguments(call)) for call in (0, *program.calls)]
    where = stage("lowering it on this sample", 0)
    with fenced(seed):
        lowered = _lowered(program, backend, ops)
    tally.ops.update(ops)
    if isinstance(expected[0], Exception):
        tally.invalid += 1
        if problem := _problem(expected[0], lowered, 0):
            tally.failures[seed] = f"{where}: {problem}"
        return tally
    for call in program.calls:
        if isinstance(actual := lowered, torch.nn.Module):
            where = stage(f"on this call, after the sample {program.sample_sizes()}", call)
            actual = _attempt(lowered, program.arguments(call))
        if problem := _problem(expected[call], actual, program.slack):
            tally.failures.setdefault(seed, f"{where}: {problem}")
        if isinstance(expected[call], Exception):
            tally.invalid += 1
        elif program.is_in_range(call):
            tally.valid += 1
            if _is_refusal(actual):
                tally.refusals.append((seed, f"{actual.what} at {actual.at}"))
    return tally


@torch.no_grad()
def _work(seeds, backend, pipe):
    faulthandler.disable()  # the parent reports a crash
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FallbackWarning)  # it would hide a broken converter
    torch.set_num_threads(1)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        pipe.send(judge(seed, backend, pipe.send))


def tallies(seeds, backend):
    """One for each seed, in order."""
    context, pending = multiprocessing.get_context("fork"), collections.deque(seeds)
    while pending:
        batch, stage = list(pending)[:_PROGRAMS_IN_A_CHILD], "starting"
        mine, its = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(batch, backend, its), daemon=True)
        child.start()
        its.close()
        try:
            while pending and pending[0] in batch:
                if isinstance(message := mine.recv(), str):
                    stage = message
                else:
                    pending.popleft()
                    yield message
        except EOFError:
            child.join()
            code = child.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            yield Tally(programs=1, failures={pending.popleft(): f"{stage}: it dies of {cause}"})
        finally:
            child.kill()
            child.join()
