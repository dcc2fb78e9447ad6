// Kills any program that is started in either of two cgroups, before its first
// instruction. It reads no kernel structure, so it needs no BTF.

#include "common.h"

#define SIGKILL 9

struct trip {
	__u64 cgroup;
	__u8 program[16];
};
const struct trip *export_trip __attribute__((unused));

FEED(1 << 16);

volatile const __u64 cgroups[2];

SEC("raw_tracepoint/sched_process_exec") int paddock_trip(void *ctx)
{
	struct trip trip = { .cgroup = bpf_get_current_cgroup_id() };
	if (trip.cgroup != cgroups[0] && trip.cgroup != cgroups[1])
		return 0;
	bpf_get_current_comm(trip.program, sizeof(trip.program));
	emit(&trip, sizeof(trip));
	bpf_send_signal(SIGKILL);
	return 0;
}
