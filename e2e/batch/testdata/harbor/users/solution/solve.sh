#!/bin/bash
id -un >out/name
cat secret >>out/name
