#!/bin/bash
if cmp -s /key /logs/artifacts/capital; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
