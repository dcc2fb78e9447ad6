#!/bin/bash
# The agent is the account "user", and this script is root.
if [[ $(cat /tmp/greeting) == "Hello Ada" && $(stat -c %U /tmp/greeting) == user && $(id -u) == 0 ]]; then
	echo 1
else
	echo 0
fi >/logs/verifier/reward.txt
