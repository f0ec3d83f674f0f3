import os

from cartpole.learner import learn

_, record, calls = learn(threads=os.cpu_count() or 1)
print(f"the pole stays up for {record:.0f} steps, after {calls:,} calls of the policy")
