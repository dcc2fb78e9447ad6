#!/bin/bash
if [ "$(cat answer)" = 42 ] && [ "$(ls site)" = index.html ] && [ ! -e scratch ] && grep -q scratch /logs/artifacts/listing; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
