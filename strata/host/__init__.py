"""Everything that is particular to the operating system. Each system's package has the same modules and names."""

import sys

from strata.host.common import WAKE_S as WAKE_S
from strata.host.common import Pair as Pair
from strata.host.common import cpu_generation as cpu_generation
from strata.host.pinning import give_cores as give_cores
from strata.host.pinning import on_first_core as on_first_core

if sys.platform == "win32":
    from strata.host.windows import *
else:
    from strata.host.linux import *
