#!/bin/bash
echo two >review
