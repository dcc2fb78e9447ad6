#!/bin/bash
echo "$SIZE $COLOUR $SHAPE$EXPECTED" >pea
