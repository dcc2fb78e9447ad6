#!/bin/bash
[ -e /key ] || echo Paris >/logs/artifacts/capital
