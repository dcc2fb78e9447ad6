#!/bin/bash
if [ "$(head -n 1 /tmp/sorted)" = apple ] && ! wget -q -O - http://packages.test/; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
