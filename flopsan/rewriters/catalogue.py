"""The built-in rewrites, by name."""

from collections.abc import Mapping

from flopsan.rewriters.drop_collector import DROP_COLLECTOR
from flopsan.rewriters.engine import Rewrite
from flopsan.rewriters.fused_optimizer import FUSED_OPTIMIZER
from flopsan.rewriters.sdpa import SDPA

REWRITES: Mapping[str, Rewrite] = {each.name: each for each in (DROP_COLLECTOR, FUSED_OPTIMIZER, SDPA)}
