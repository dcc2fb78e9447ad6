#!/bin/bash
wget -q -O answer http://packages.test/answer
