#!/bin/bash
# Runs pieces of bash in one shell: bash kernel.sh MARKER. Each request is a command that
# sources the code, and ends with a NUL. Events are as for kernel.py.

readonly __marker=$1
shift
# The code may redirect its standard streams without harm to these.
exec {__requests}<&0 {__out}>&1 {__err}>&2 </dev/null
trap 'return 130 2>/dev/null' INT

while IFS= builtin read -r -d '' -u "$__requests" __request; do
	builtin eval "$__request"
	__status=$?
	if ((__status != 0)); then
		builtin printf '%s{"type": "error", "name": "ExitStatus", "value": "%d", "traceback": ""}\n' "$__marker" "$__status" >&"$__out"
	fi
	builtin printf '%s{"type": "end"}\n' "$__marker" >&"$__out"
	builtin printf '%s{"type": "end"}\n' "$__marker" >&"$__err"
done
