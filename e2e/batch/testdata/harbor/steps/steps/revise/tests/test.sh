#!/bin/bash
. /tests/reward.sh
reward [ "$(xargs <text)" = "one two" ]
