#!/bin/bash
httpd -f -p 8080 -h /app >/dev/null 2>&1 &
for _ in {1..100}; do wget -q -O - http://127.0.0.1:8080/ && break; sleep 0.1; done
