// Kills any program that is started in a listed cgroup, before its first instruction.
// It reads no kernel structure, so it needs no BTF.

#include "feed.h"

#define SIGKILL 9

struct trip {
	__u64 cgroup;
	__u8 program[16];
};
const struct trip *export_trip __attribute__((unused));

SEC("raw_tracepoint/sched_process_exec") int paddock_trip(void *ctx)
{
	struct trip trip = { .cgroup = bpf_get_current_cgroup_id() };
	struct tally *listed = bpf_map_lookup_elem(&paddock_tallies, &trip.cgroup);
	if (!listed)
		return 0;
	bpf_get_current_comm(trip.program, sizeof(trip.program));
	emit(listed->sandbox, &trip, sizeof(trip));
	bpf_send_signal(SIGKILL);
	return 0;
}
