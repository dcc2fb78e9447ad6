#!/bin/bash
echo 42 >answer
mkdir site
touch site/index.html site/draft.tmp scratch
