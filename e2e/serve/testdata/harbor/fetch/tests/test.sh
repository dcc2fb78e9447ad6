#!/bin/bash
# The build and the agent reached the server, and the verifier must not.
if [[ $(cat /package /answer) == /package/answer ]] && ! wget -q -O - http://packages.test/; then
	echo 1
else
	echo 0
fi >/logs/verifier/reward.txt
