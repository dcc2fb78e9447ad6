#!/bin/bash
# shellcheck source=/dev/null
. /tests/reward.sh
reward grep -qx one text
