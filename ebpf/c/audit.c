// Reports each program that a process in one cgroup starts.

#include "common.h"
#include <bpf/bpf_core_read.h>

#define MAX_PATH 4096
#define MAX_ARGS 16384

// The few kernel fields that are read. The loader finds their real offsets.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct upid {
	int nr;
};
struct pid {
	unsigned int level;
	struct upid numbers[1];
};
struct mm_struct {
	unsigned long arg_start, arg_end;
};
struct task_struct {
	struct mm_struct *mm;
	struct task_struct *real_parent, *group_leader;
	struct pid *thread_pid;
};
struct linux_binprm {
	const char *filename;
};
#pragma clang attribute pop

// An event is this header, the path, and the NUL-terminated arguments.
struct exec_header {
	__u32 pid, ppid, uid;
	__u32 path_size;
	__u32 truncated;
};
const struct exec_header *export_exec_header __attribute__((unused));

struct exec {
	struct exec_header header;
	char data[MAX_PATH + MAX_ARGS];
};

// An event is too large for the stack.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__uint(value_size, sizeof(struct exec));
} paddock_scratch SEC(".maps");

FEED(1 << 20);

volatile const __u64 watched_cgroup;

// pid_at returns a process's number in the pid namespace at the given depth, or
// zero if it lives further out.
static __always_inline __u32 pid_at(struct task_struct *task, unsigned int level)
{
	struct pid *pid = BPF_CORE_READ(task, group_leader, thread_pid);
	if (BPF_CORE_READ(pid, level) < level)
		return 0;
	struct upid *upid = (void *)pid + bpf_core_field_offset(pid->numbers) +
			    level * bpf_core_type_size(struct upid);
	return BPF_CORE_READ(upid, nr);
}

// This fires after the new program is in place and before it runs, so nothing
// can change the arguments under us.
SEC("raw_tracepoint/sched_process_exec") int paddock_exec(struct bpf_raw_tracepoint_args *ctx)
{
	if (bpf_get_current_cgroup_id() != watched_cgroup)
		return 0;
	__u32 zero = 0;
	struct exec *e = bpf_map_lookup_elem(&paddock_scratch, &zero);
	if (!e)
		return 0;

	struct task_struct *task = (void *)ctx->args[0];
	struct linux_binprm *program = (void *)ctx->args[2];
	unsigned int level = BPF_CORE_READ(task, thread_pid, level);
	e->header.pid = pid_at(task, level);
	e->header.ppid = pid_at(BPF_CORE_READ(task, real_parent), level);
	e->header.uid = bpf_get_current_uid_gid();

	long copied = bpf_probe_read_kernel_str(e->data, MAX_PATH, BPF_CORE_READ(program, filename));
	__u64 path_size = (copied > 0 ? copied - 1 : 0) & (MAX_PATH - 1);
	e->header.path_size = path_size;

	unsigned long start = BPF_CORE_READ(task, mm, arg_start);
	__u64 whole = BPF_CORE_READ(task, mm, arg_end) - start;
	__u64 args_size = whole < MAX_ARGS ? whole : MAX_ARGS - 1;
	barrier_var(args_size); // keeps the mask, which the verifier needs
	args_size &= MAX_ARGS - 1;
	if (bpf_probe_read_user(e->data + path_size, args_size, (void *)start))
		args_size = 0;
	e->header.truncated = args_size < whole;

	emit(e, sizeof(e->header) + path_size + args_size);
	return 0;
}
