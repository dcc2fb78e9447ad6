#!/bin/bash
touch begun
sleep 600
