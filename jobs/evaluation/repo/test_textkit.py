"""The tests that the agent sees. All fail at first. Run one as: python3 test_textkit.py slug"""

import sys

import textkit

CASES = {
    "slug": (textkit.slug("Hello  World"), "hello-world"),
    "clip": (textkit.clip("abcdef", 4), "abc~"),
    "ordinal": (textkit.ordinal(11), "11th"),
}

got, want = CASES[sys.argv[1]]
sys.exit(None if got == want else f"got {got!r}, want {want!r}")
