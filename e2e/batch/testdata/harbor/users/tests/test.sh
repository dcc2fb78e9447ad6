#!/bin/bash
if [ "$(cat out/name)" = worker ] && [ "$(cat secret)" = hidden ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
