"""What a team of 16 lanes is on each target. A compiler process builds for one target, and so has one form."""

import os

from strata.kernels.forms.cpu import Avx2Form, CpuForm, VnniForm
from strata.kernels.forms.form import Form
from strata.kernels.forms.gpu import IntelForm, IntelOnCpuForm, NvidiaForm

_FORMS: dict[str, type[Form]] = {
    "cpu-vnni": VnniForm,
    "cpu-avx2": Avx2Form,
    "cpu-portable": CpuForm,
    "intel-gpu": IntelForm,
    "intel-gpu-on-cpu": IntelOnCpuForm,
    "nvidia": NvidiaForm,
    "nvidia-pascal": NvidiaForm,
}

# numba fixes a type's LLVM shape for the life of the process, so the process that starts a compiler names its target.
FORM = _FORMS[os.environ["STRATA_COMPILER_TARGET"]]()
