#!/bin/sh
# A task of the soak. It tells the witness what it does, under a name for this one run.
# shellcheck disable=SC2154 # Nomad sets these
task=$NOMAD_META_task status=$NOMAD_META_status pause=$NOMAD_META_pause
read -r run </proc/sys/kernel/random/uuid
tell() { wget -qO /dev/null "http://witness.test/$task/$run/$1" || exit 99; }

tell began
# Only these two files are synced, so that the rest is as a crash would find it.
for file in edited added; do
	echo "edit $run" | dd of="$file" conv=fsync 2>/dev/null || exit 97
done
tell synced
sleep "$pause"
case $1 in
timeout) while sleep 0.5; do tell alive; done ;;
oom) tell ending && exec tail /dev/zero ;;
flood) tell ending && exec yes ;;
output) seq "$((status * 40))" ;;
credential)
	env
	curl -sS --fail-with-body -H "Authorization: Bearer $API_KEY" "https://api.test/$task" || status=98
	;;
trespass)
	for host in forbidden.test "$2"; do
		[ "$(curl -s -o /dev/null -w '%{http_code}' "http://$host")" != 403 ] || tell refused
	done
	;;
esac
tell ending
exit "$status"
