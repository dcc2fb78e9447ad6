// Cgroup programs that permit TCP connections to listed destinations, and no
// other use of IP.

#include "common.h"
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

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 4096);
	__type(key, struct destination);
	__type(value, __u8);
} paddock_permits SEC(".maps");

FEED(1 << 16);

static __always_inline int judge(struct destination *to)
{
	to->cgroup = bpf_get_current_cgroup_id();
	if (bpf_map_lookup_elem(&paddock_permits, to))
		return PERMIT;
	emit(to, sizeof(*to));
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
