"""The verifier. It runs in a fresh sandbox, with tests that the agent never sees."""

import os
import sys
from pathlib import Path

import textkit

CHECKS = {
    "slug": [textkit.slug(a) == b for a, b in [("A  B", "a-b"), (" A B ", "a-b"), ("A\tB", "a-b"), ("A", "a")]],
    "clip": [textkit.clip("abcdef", n) == b for n, b in [(4, "abc~"), (1, "~"), (6, "abcdef"), (9, "abcdef")]],
    "ordinal": [textkit.ordinal(n) == b for n, b in [(11, "11th"), (12, "12th"), (113, "113th"), (21, "21st")]],
}

passed = CHECKS[os.environ["PADDOCK_TASK"]]
print(f"{sum(passed)} of {len(passed)} checks pass")
Path(os.environ["PADDOCK_SCORE"]).write_text(str(sum(passed) / len(passed)))
sys.exit(0 if all(passed) else 1)
