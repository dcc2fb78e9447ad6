#!/bin/bash
# shellcheck source=/dev/null
. /tests/reward.sh
reward [ "$(xargs <text)" = "one two" ]
