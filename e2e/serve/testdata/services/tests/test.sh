#!/bin/bash
set -x
[ "$(wget -q -O - http://notes/note)" = hello ] && ! ps | grep 'sleep 77[7]' && echo 1 >/logs/verifier/reward.txt
