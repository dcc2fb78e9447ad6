// What the programs share. Programs and maps are named paddock_* so that an
// operator can tell them apart in bpftool.

#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// The kernel offers its tracing helpers only to programs under such a licence.
char LICENSE[] SEC("license") = "Dual BSD/GPL";

// FEED declares a ring buffer and the count of what did not fit in it.
#define FEED(bytes)                                 \
	struct {                                    \
		__uint(type, BPF_MAP_TYPE_RINGBUF); \
		__uint(max_entries, bytes);         \
	} paddock_events SEC(".maps");              \
	struct {                                    \
		__uint(type, BPF_MAP_TYPE_ARRAY);   \
		__uint(max_entries, 1);             \
		__type(key, __u32);                 \
		__type(value, __u64);               \
	} paddock_dropped SEC(".maps")

#define emit(event, size) emit_or_count(&paddock_events, &paddock_dropped, event, size)

static __always_inline void emit_or_count(void *ring, void *dropped, void *event, __u64 size)
{
	if (bpf_ringbuf_output(ring, event, size, 0) == 0)
		return;
	__u32 zero = 0;
	__u64 *count = bpf_map_lookup_elem(dropped, &zero);
	if (count)
		__sync_fetch_and_add(count, 1);
}
