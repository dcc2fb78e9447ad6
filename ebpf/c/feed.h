// How a program that all sandboxes share reports to one of them. A sandbox is known by the
// ID of its gateway's cgroup, which the kernel gives to no other cgroup.

#pragma once

#include "common.h"

#define MAX_SANDBOXES 4096

struct tally {
	__u64 sandbox; // to which this cgroup belongs
	__u64 dropped; // events that did not fit in the ring
};

// By cgroup. A sandbox may list one besides its gateway's.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 2 * MAX_SANDBOXES);
	__type(key, __u64);
	__type(value, struct tally);
} paddock_tallies SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_SANDBOXES);
	__type(key, __u64);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_RINGBUF);
		__uint(max_entries, 1 << 16);
	});
} paddock_rings SEC(".maps");

// emit sends a sandbox an event, or counts it as dropped.
static __always_inline void emit(__u64 sandbox, void *event, __u64 size)
{
	void *ring = bpf_map_lookup_elem(&paddock_rings, &sandbox);
	if (ring && bpf_ringbuf_output(ring, event, size, 0) == 0)
		return;
	struct tally *tally = bpf_map_lookup_elem(&paddock_tallies, &sandbox);
	if (tally)
		__sync_fetch_and_add(&tally->dropped, 1);
}
