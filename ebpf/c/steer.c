// Hands every new TCP connection in a network namespace to one listener,
// whatever address and port it was meant for.

#include "common.h"
#include <linux/in.h>

// With types, the kernel would refuse the map, and take an RCU grace period to do so.
struct {
	__uint(type, BPF_MAP_TYPE_SOCKMAP);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u64));
} paddock_gateway SEC(".maps");

SEC("sk_lookup") int paddock_steer(struct bpf_sk_lookup *ctx)
{
	if (ctx->protocol != IPPROTO_TCP)
		return SK_PASS;

	// With no socket assigned the kernel resets the connection, so a workload
	// whose gateway has died learns of it at once.
	__u32 zero = 0;
	struct bpf_sock *listener = bpf_map_lookup_elem(&paddock_gateway, &zero);
	if (listener) {
		bpf_sk_assign(ctx, listener, 0);
		bpf_sk_release(listener);
	}
	return SK_PASS;
}
