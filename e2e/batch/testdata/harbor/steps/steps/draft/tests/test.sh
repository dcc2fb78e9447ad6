#!/bin/bash
. /tests/reward.sh
reward grep -qx one text
