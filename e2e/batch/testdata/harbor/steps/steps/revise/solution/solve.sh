#!/bin/bash
cat review >>text
ls /tests >>text
