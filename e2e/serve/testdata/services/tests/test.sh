#!/bin/bash
set -x
[ "$(wget -q -O - http://notes/note)" = hello ] && ! grep -q 'sleep.77[7]' /proc/[0-9]*/cmdline && echo 1 >/logs/verifier/reward.txt
