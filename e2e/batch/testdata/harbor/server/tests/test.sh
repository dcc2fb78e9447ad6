#!/bin/bash
if [ -e /tmp/warm ] && [ "$(wget -q -O - http://127.0.0.1:8080/)" = served ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
