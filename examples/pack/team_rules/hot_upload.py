"""A metric is uploaded at every step, and the step waits for the network."""

from flopsan.rewriters import replace_call
from flopsan.rules import Rule, Suspicion


def check(code):
    for call in code.calls("mylib.metrics.upload"):
        if code.heat(call).hot:
            yield Suspicion(call, "Queue the metric, and upload it at the end of the epoch.", "high")


INVALID = """
from mylib import metrics

for batch in loader:
    model(batch).backward()
    metrics.upload("loss")  # here
"""
VALID = INVALID.replace("    metrics", "metrics")

RULE = Rule("hot-upload", check=check, rewrite="queue-metric", invalid=[INVALID], valid=[VALID])
REWRITE = replace_call("queue-metric", RULE.name, "behaviour", "mylib.metrics.upload", "mylib.metrics.queue")
