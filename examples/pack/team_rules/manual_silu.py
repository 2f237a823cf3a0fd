"""`x * sigmoid(x)` is two passes over the activations, where F.silu is one."""

from flopsan.rules import Job, Rule, claims_at


def find(profile):
    for ops in profile.chains("sigmoid", "mul"):
        yield from claims_at(profile, ops, "Use F.silu.", shares=0.5, smallest_share=0)


JOB = """
class Net(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x * torch.sigmoid(x)  # here

net = Net(4, 4096)
for _ in range(1000):
    net(torch.ones(256, 4)).sum().backward()
"""

RULE = Rule("manual-silu", find=find, sure_with=["fx"], invalid=[Job(JOB)])
