#!/bin/bash
sort names >sorted
