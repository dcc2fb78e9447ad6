#!/bin/bash
echo "$GREETING $(cat name.txt)" >/tmp/greeting
