#!/bin/bash
echo one >text
