#!/bin/bash
right=0
[ "$(cat pea)$SHAPE" = "$EXPECTED" ] && right=1
echo "{\"reward\": $right, \"style\": 0.5}" >/logs/verifier/reward.json
echo 0.25 >/logs/verifier/reward.txt
exit 3
