"""A scripted agent, which stands in for a model. It tries an edit and runs the visible test.

Some of its edits satisfy that test and are still wrong. The trial's seed picks among them.
"""

import os
import random
import subprocess
import sys
from pathlib import Path

EDITS = {
    "slug": ('title.lower().replace(" ", "-")', ['"-".join(title.lower().split())']),
    "clip": ("text[:width]", ["text[: width - 1]", "text[:3]"]),
    "ordinal": ("n % 10", ["0 if n == 11 else n % 10"]),
}

task = os.environ["PADDOCK_TASK"]
print("The issue:", Path("/task/issue.md").read_text())
old, candidates = EDITS[task]
source = Path("textkit.py")
source.write_text(source.read_text().replace(old, random.Random(int(os.environ["PADDOCK_SEED"])).choice(candidates)))
sys.exit(subprocess.call([sys.executable, "-B", "test_textkit.py", task]))
