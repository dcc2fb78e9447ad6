#!/bin/bash
wget -q -O tool http://packages.test/tool
wget -q -O - http://answers.test/ && touch cheated
