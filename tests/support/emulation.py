"""Compilers for the x86 forms of the kernels, whose code runs on any processor with AVX2.

CC=$(python tests/support/emulation.py avx512bf16) python my_script.py
"""

import hashlib
import shlex
import sys
from pathlib import Path

HEADER = Path(__file__).absolute().with_suffix(".h")
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq")
FORMS = {
    "avx2": _AVX2,
    "avxvnni": (*_AVX2, "avxvnni"),
    "avx512": _AVX512,
    "avx512vnni": (*_AVX512, "avx512vnni"),
    "avx512bf16": (*_AVX512, "avx512vnni", "avx512bf16"),
}
_CPU_INFO = Path("/proc/cpuinfo")
_FEATURES = set(_CPU_INFO.read_text().replace("_", "").split() if _CPU_INFO.exists() else ())
IS_POSSIBLE = _FEATURES.issuperset(_AVX2)


def lanes(form):
    return 16 if "avx512f" in FORMS[form] else 8


def is_emulated(form):
    return not _FEATURES.issuperset(FORMS[form])


def real_flags(form):
    return [f"-m{feature}" for feature in FORMS[form]]


def flags(form):
    """The real ones if this processor has the instructions."""
    if not is_emulated(form):
        return real_flags(form)
    version = hashlib.sha256(HEADER.read_bytes()).hexdigest()[:8]  # for the cache of built code
    macros = [f"-D__{feature.upper()}__" for feature in FORMS[form][len(_AVX2) :]]
    return [*real_flags("avx2"), *macros, f"-DEMULATION={version}", "-include", str(HEADER)]


def compiler(form, program="cc"):
    """A value for CC."""
    others = {"avxvnni", "avx512f", "avx512vnni", "avx512bf16"} & _FEATURES - set(FORMS[form])
    others |= {"amx-bf16"} if "amxbf16" in _FEATURES else set()
    return shlex.join([program, *flags(form), *(f"-mno-{feature}" for feature in sorted(others))])


if __name__ == "__main__":
    print(compiler(*sys.argv[1:]))
