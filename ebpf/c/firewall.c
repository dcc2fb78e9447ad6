// Cgroup programs that permit TCP connections to listed destinations, and no
// other use of IP.

#include "feed.h"
#include <linux/in.h>

#define SOCK_STREAM 1
#define SOCK_DGRAM 2

enum { REFUSE, PERMIT };

struct destination {
	__u64 cgroup;
	__u32 addr[4]; // network order; IPv4 as ::ffff:a.b.c.d
	__u32 port;
	__u32 protocol;
};
const struct destination *export_destination __attribute__((unused));

// Each sandbox has a set of its own, so that none can fill another's.
struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_SANDBOXES);
	__type(key, __u64);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_HASH);
		__uint(map_flags, BPF_F_NO_PREALLOC);
		__uint(max_entries, 4096);
		__uint(key_size, sizeof(struct destination));
		__uint(value_size, 1);
	});
} paddock_permits SEC(".maps");

// The sandbox of each cgroup that the programs are attached to. The kernel makes the entry as
// zero, which is no sandbox, and removes it with the cgroup.
struct {
	__uint(type, BPF_MAP_TYPE_CGROUP_STORAGE);
	__type(key, __u64);
	__type(value, __u64);
} paddock_owners SEC(".maps");

// judge consults the sandbox in which the socket was made, about the cgroup that uses it.
static __always_inline int judge(struct destination *to)
{
	__u64 sandbox = *(__u64 *)bpf_get_local_storage(&paddock_owners, 0);
	void *permits = bpf_map_lookup_elem(&paddock_permits, &sandbox);
	to->cgroup = bpf_get_current_cgroup_id();
	if (permits && bpf_map_lookup_elem(permits, to))
		return PERMIT;
	emit(sandbox, to, sizeof(*to));
	return REFUSE;
}

static __always_inline int judge4(struct bpf_sock_addr *ctx)
{
	struct destination to = {
		.addr = { 0, 0, bpf_htonl(0xffff), ctx->user_ip4 },
		.port = bpf_ntohs(ctx->user_port),
		.protocol = ctx->protocol,
	};
	return judge(&to);
}

static __always_inline int judge6(struct bpf_sock_addr *ctx)
{
	struct destination to = {
		.addr = { ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3] },
		.port = bpf_ntohs(ctx->user_port),
		.protocol = ctx->protocol,
	};
	return judge(&to);
}

SEC("cgroup/connect4") int paddock_conn4(struct bpf_sock_addr *ctx) { return judge4(ctx); }
SEC("cgroup/connect6") int paddock_conn6(struct bpf_sock_addr *ctx) { return judge6(ctx); }
SEC("cgroup/sendmsg4") int paddock_send4(struct bpf_sock_addr *ctx) { return judge4(ctx); }
SEC("cgroup/sendmsg6") int paddock_send6(struct bpf_sock_addr *ctx) { return judge6(ctx); }

// Only TCP and UDP pass through the hooks above, so no other socket may exist.
SEC("cgroup/sock_create") int paddock_socket(struct bpf_sock *sk)
{
	if (sk->type == SOCK_STREAM && sk->protocol == IPPROTO_TCP)
		return PERMIT;
	if (sk->type == SOCK_DGRAM && sk->protocol == IPPROTO_UDP)
		return PERMIT;
	struct destination nowhere = { .protocol = sk->protocol };
	return judge(&nowhere);
}
