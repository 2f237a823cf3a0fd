from textwrap import dedent

import pytest

from flopsan.rewriters.catalogue import REWRITES
from flopsan.rewriters.engine import propose


@pytest.fixture
def rewrite():
    """Apply one rewrite to source text, and hold it to what every rewrite promises."""

    def apply(name, code, sites=None):
        proposal = propose("job.py", dedent(code).lstrip("\n").encode(), {REWRITES[name]: sites})
        compile(proposal.after, "job.py", "exec")
        assert bool(proposal.changes) == (proposal.after != proposal.before)
        if sites is None:
            assert propose("job.py", proposal.after, {REWRITES[name]: None}).after == proposal.after
        return proposal

    return apply
