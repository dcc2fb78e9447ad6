// Lets only the kernel settings on a list be changed.

#include "common.h"

// A name is a path below /proc/sys. On the list, it stands for all that start with its bits.
struct name {
	__u32 bits;
	char text[128];
};

// A range bounds the number that a setting may be given. If max is 0, any text is permitted.
struct range {
	__u64 min, max;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 64);
	__uint(key_size, sizeof(struct name));
	__uint(value_size, sizeof(struct range));
} paddock_settings SEC(".maps");

SEC("cgroup/sysctl") int paddock_sysctl(struct bpf_sysctl *ctx)
{
	if (!ctx->write)
		return 1;
	struct name name = { .bits = 8 * sizeof(name.text) };
	if (bpf_sysctl_get_name(ctx, name.text, sizeof(name.text), 0) < 0)
		return 0;
	struct range *range = bpf_map_lookup_elem(&paddock_settings, &name);
	if (!range)
		return 0;
	if (!range->max)
		return 1;
	char text[32] = {};
	unsigned long value = 0;
	if (bpf_sysctl_get_new_value(ctx, text, sizeof(text)) < 0 || bpf_strtoul(text, sizeof(text), 0, &value) < 0)
		return 0;
	return value >= range->min && value <= range->max;
}
