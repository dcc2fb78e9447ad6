#!/bin/bash
echo "$GREETING" >/dev/tcp/notes/7000
sleep 777
