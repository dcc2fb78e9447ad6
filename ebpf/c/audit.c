// Reports what the processes of some cgroups do, each cgroup to a ring of its own.
//
// System calls are seen as they return. By then the result is known, the kernel has
// paged in the names, and a call that seccomp refused has not been skipped, as it is
// on entry.

#include "event.h"

#define CALLS 512
#define MAX_WATCHED 4096
#define RING_SIZE (1 << 20)
#define ROOT_CGROUP 1

// As in package i386.
enum { SOCKETCALL = 102, IPC = 117, SOCKETCALL_SLOTS = 512, IPC_SLOTS = 544, SLOTS = 576, NO_COUNTERPART = 0xffff };

// How to treat a system call. Any that is refused is reported, whatever its rule.
enum method {
	METHOD_NONE,
	METHOD_PROBE, // programs try it and fall back, so ENOSYS is not news
	METHOD_CALL,
	METHOD_CLONE, // a call if it makes a namespace
	METHOD_PTRACE, // a call if it attaches
	METHOD_PRCTL, // a call if it installs a seccomp filter
	METHOD_FILE,
	METHOD_OPEN,
	METHOD_OPEN_HOW, // its flags are behind a pointer
	METHOD_CONNECT,
	METHOD_BIND,
};

// Arguments are counted from 1, and 0 is none.
struct name_rule {
	__u8 dir, text;
	__u8 literal; // the text is not a path to look up
};
struct rule {
	__u8 method;
	__u8 flags; // without them an open is for writing
	struct name_rule names[2];
};

// The loader sets these.
volatile const struct rule rules[CALLS];
volatile const __u16 counterparts[SLOTS];
volatile const __u8 report_reads;
// In a guest all that is outside the root cgroup is one workload, whose key is 1.
volatile const __u8 in_guest;

struct tally {
	__u64 lost[KINDS];
	__u64 last_exit;
	__u64 calls[CALLS];
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_WATCHED);
	__type(key, __u64);
	__type(value, struct tally);
} paddock_tallies SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_WATCHED);
	__type(key, __u64);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_RINGBUF);
		__uint(max_entries, RING_SIZE);
	});
} paddock_rings SEC(".maps");

// A draft is too large for the stack. One program can preempt another, so each has its own.
enum { EXEC_DRAFT, EXIT_DRAFT, CALL_DRAFT, DRAFTS };
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, DRAFTS);
	__type(key, __u32);
	__uint(value_size, sizeof(struct draft));
} paddock_drafts SEC(".maps");

const enum method *export_method __attribute__((unused));

static __always_inline __u64 watch_key(void)
{
	__u64 cgroup = bpf_get_current_cgroup_id();
	return in_guest ? cgroup > ROOT_CGROUP : cgroup;
}

// watched returns NULL for a process that is none of our business.
static __always_inline struct tally *watched(void)
{
	__u64 key = watch_key();
	return bpf_map_lookup_elem(&paddock_tallies, &key);
}

// is_launching tells the calls with which the agent's child prepares a command. Until its execve,
// the child has made as many as its parent, which is outside the workload. All that the workload
// starts has made more, even with CLONE_PARENT.
__noinline int is_launching(__u64 call)
{
	struct task_struct *task = current(), *parent = BPF_CORE_READ(task, real_parent);
	if (call == EXECVE || BPF_CORE_READ(task, self_exec_id) != BPF_CORE_READ(parent, self_exec_id))
		return 0;
	return !upid_at(parent, in_guest ? 1 : BPF_CORE_READ(task, thread_pid, level));
}

// begin starts an event about the current process. Numbers and paths are those that
// the first process of the workload would use, even after a chroot.
__noinline int begin(struct draft *d, enum kind kind)
{
	if (!d)
		return 0;
	struct task_struct *task = current();
	unsigned int level = in_guest ? 1 : BPF_CORE_READ(task, thread_pid, level);
	struct upid *self = upid_at(task, level), *parent = upid_at(BPF_CORE_READ(task, real_parent), level);
	struct fs_struct *fs = BPF_CORE_READ(self, ns, child_reaper, fs);

	d->size = 0;
	d->root_filesystem = (__u64)BPF_CORE_READ(fs, root.dentry, d_sb);
	d->root_dentry = (__u64)BPF_CORE_READ(fs, root.dentry);
	d->event = (struct event){ .kind = kind, .uid = bpf_get_current_uid_gid() };
	d->event.pid = BPF_CORE_READ(self, nr);
	d->event.ppid = BPF_CORE_READ(parent, nr);
	return 0;
}

// ring_share is how full the ring may be for an event to enter. The last quarter is kept for
// programs and refused calls, and half of that for programs, so that a flood cannot hide them.
static __always_inline __u64 ring_share(struct event *e)
{
	if (e->kind == KIND_EXEC)
		return RING_SIZE;
	if (e->result == -EPERM || e->result == -ENOSYS || (e->flags & FLAG_FOREIGN))
		return RING_SIZE / 8 * 7;
	return RING_SIZE / 4 * 3;
}

// submit sends an event, or counts it as lost.
__noinline int submit(struct draft *d)
{
	__u64 key = watch_key();
	void *ring = bpf_map_lookup_elem(&paddock_rings, &key);
	if (!d)
		return 0;
	__u64 kind = d->event.kind, size = d->size;
	if (ring && size <= sizeof(d->data) &&
	    bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) < ring_share(&d->event) &&
	    bpf_ringbuf_output(ring, &d->event, sizeof(d->event) + size, 0) == 0)
		return 0;

	struct tally *tally = watched();
	barrier_var(kind);
	if (tally && kind < KINDS)
		__sync_fetch_and_add(&tally->lost[kind], 1);
	return 0;
}

static __always_inline struct draft *draft(__u32 which, enum kind kind)
{
	struct draft *d = bpf_map_lookup_elem(&paddock_drafts, &which);
	begin(d, kind);
	return d;
}

// This fires after the new program is in place and before it runs, so nothing can
// change the arguments under us. The names are the path as given with the working
// directory, and the arguments with the file that was loaded.
SEC("raw_tracepoint/sched_process_exec") int paddock_exec(struct bpf_raw_tracepoint_args *ctx)
{
	struct draft *d = watched() ? draft(EXEC_DRAFT, KIND_EXEC) : NULL;
	if (!d)
		return 0;
	struct task_struct *task = (void *)ctx->args[0];
	struct linux_binprm *program = (void *)ctx->args[2];

	long n = bpf_probe_read_kernel_str(d->data, MAX_PATH, BPF_CORE_READ(program, filename));
	d->size = n > 0 ? n - 1 : 0;
	end_part(d, 0);
	struct fs_struct *fs = BPF_CORE_READ(task, fs);
	add_place(d, 0, place_of(fs, pwd));

	unsigned long start = BPF_CORE_READ(task, mm, arg_start);
	__u64 whole = BPF_CORE_READ(task, mm, arg_end) - start;
	__u64 size = whole < MAX_ARGS ? whole : MAX_ARGS - 1;
	barrier_var(size); // keeps the mask, which the verifier needs
	size &= MAX_ARGS - 1;
	char *to = room(d, MAX_ARGS);
	if (!to || bpf_probe_read_user(to, size, (void *)start))
		size = 0;
	if (size < whole)
		d->event.flags |= FLAG_TRUNCATED;
	d->size += size;
	end_part(d, 2);
	struct file *file = BPF_CORE_READ(program, file);
	add_place(d, 1, place_of(file, f_path));
	return submit(d);
}

SEC("raw_tracepoint/sched_process_exit") int paddock_exit(struct bpf_raw_tracepoint_args *ctx)
{
	struct tally *tally = watched();
	struct task_struct *task = (void *)ctx->args[0];
	if (!tally || BPF_CORE_READ(task, signal, live.counter) != 0)
		return 0;
	// Two threads that end together can each find that none is left.
	__u64 process = BPF_CORE_READ(task, group_leader, start_time);
	if (tally->last_exit == process)
		return 0;
	tally->last_exit = process;

	struct draft *d = draft(EXIT_DRAFT, KIND_EXIT);
	if (!d)
		return 0;
	d->event.result = BPF_CORE_READ(task, exit_code);
	return submit(d);
}

// counterpart returns the number of the 64-bit call that does what a 32-bit one does.
__noinline int counterpart(__u32 call, __u64 regs)
{
	__u64 args[6] = {}, slot = call;
	call_args_32(args, (void *)regs);
	if (call == SOCKETCALL && args[0] < IPC_SLOTS - SOCKETCALL_SLOTS)
		slot = SOCKETCALL_SLOTS + args[0];
	else if (call == IPC)
		slot = IPC_SLOTS + (__u16)args[0];
	else if (call >= SOCKETCALL_SLOTS)
		return NO_COUNTERPART;
	barrier_var(slot);
	return slot < SLOTS ? counterparts[slot] : NO_COUNTERPART;
}

// add_args_32 adds the arguments of a 32-bit call. Of those that socketcall has in memory,
// only the first three are of interest.
__noinline int add_args_32(struct draft *d, __u64 address)
{
	if (!d)
		return 0;
	struct pt_regs *regs = (void *)address;
	call_args_32(d->event.args, regs);
	if (call_number(regs) != SOCKETCALL)
		return 0;
	__u32 args[3] = {};
	void *from = (void *)d->event.args[1];
	bpf_probe_read_user(args, 2 * sizeof(args[0]), from); // listen has no more
	bpf_probe_read_user(&args[2], sizeof(args[0]), from + 2 * sizeof(args[0]));
	for (int i = 0; i < 3; i++)
		d->event.args[i] = args[i];
	d->event.flags |= FLAG_SOCKETCALL | FLAG_FROM_CALLER;
	return 0;
}

SEC("raw_tracepoint/sys_enter") int paddock_count(struct bpf_raw_tracepoint_args *ctx)
{
	struct tally *tally = watched();
	__u64 call = ctx->args[1];
	struct task_struct *task = current();
	if (tally && in_guest && call_is_32_bit(task))
		call = counterpart(call, ctx->args[0]);
	if (!tally || is_launching(call))
		return 0;
	barrier_var(call);
	if (call < CALLS)
		__sync_fetch_and_add(&tally->calls[call], 1);
	return 0;
}

static __always_inline __u64 arg(const __u64 args[6], __u64 position)
{
	__u64 i = position - 1;
	barrier_var(i);
	return i < 6 ? args[i] : 0;
}

// add_argument adds the name that a rule finds among the call's arguments.
__noinline int add_argument(struct draft *d, __u32 name, __u32 dir, __u32 text, __u32 literal)
{
	if (!d || (!dir && !text))
		return 0;
	__s64 from = dir ? (int)arg(d->event.args, dir) : AT_FDCWD;
	return add_name(d, name, literal ? NOWHERE : from, arg(d->event.args, text));
}

enum { UNNAMED, NAMED, IGNORED };

// add_opened says what an open did, and names the file if the kernel can.
__noinline int add_opened(struct draft *d, __u32 method, __u32 position)
{
	if (!d)
		return IGNORED;
	__u64 flags = position ? arg(d->event.args, position) : O_TRUNC;
	if (method == METHOD_OPEN_HOW)
		bpf_probe_read_user(&flags, sizeof(flags), (void *)flags);
	struct file *file = d->event.result >= 0 ? open_file(d->event.result) : NULL;
	unsigned int mode = file ? BPF_CORE_READ(file, f_mode) : 0;

	if (mode & FMODE_CREATED) {
		d->event.flags |= FLAG_CREATED;
	} else if (!(mode & FMODE_WRITE) && !(flags & (O_ACCMODE | O_CREAT | O_TRUNC))) {
		// Flags in memory may no longer be those that the kernel obeyed.
		int unsure = method == METHOD_OPEN_HOW && d->event.result >= 0;
		if (!report_reads && !unsure && d->event.result != -EPERM)
			return IGNORED;
		d->event.flags |= FLAG_READ_ONLY;
	}
	// A pipe is its own parent. The caller's name for it, such as /dev/stdout, says more.
	struct dentry *dentry = file ? BPF_CORE_READ(file, f_path.dentry) : NULL;
	if (!dentry || (BPF_CORE_READ(dentry, d_parent) == dentry && BPF_CORE_READ(file, f_path.mnt, mnt_root) != dentry))
		return UNNAMED;
	add_place(d, 0, place_of(file, f_path));
	return NAMED;
}

#define NEW_NAMESPACES 0x7e020000
#define PR_SET_SECCOMP 22
enum { PTRACE_TRACEME = 0, PTRACE_ATTACH = 16, PTRACE_SEIZE = 0x4206 };

// is_routine tells the everyday uses of some calls from those to report.
static __always_inline int is_routine(__u32 method, __u64 first, __s64 result)
{
	if (method == METHOD_CLONE) // it returns in the child too
		return !(first & NEW_NAMESPACES) || result == 0;
	if (method == METHOD_PRCTL)
		return (int)first != PR_SET_SECCOMP;
	return method == METHOD_PTRACE && first != PTRACE_TRACEME && first != PTRACE_ATTACH && first != PTRACE_SEIZE;
}

// report_call reports a watched process's call, if that is due.
__noinline int report_call(__u64 address, __s64 result)
{
	struct task_struct *task = current();
	struct pt_regs *regs = (void *)address;
	__u64 call = call_number(regs);
	if (call == (__u32)-1) // sigreturn, whose result is the interrupted code's register
		return 0;

	// Only a guest lets 32-bit calls run.
	int is_32_bit = call_is_32_bit(task), foreign = is_32_bit && !in_guest;
	if (is_32_bit && in_guest)
		call = counterpart(call, (__u64)regs);
	__u64 index = call;
	barrier_var(index);
	struct rule rule = {};
	if (!foreign && index < CALLS)
		bpf_probe_read_kernel(&rule, sizeof(rule), (void *)&rules[index]);
	int refused = foreign || result == -EPERM || (result == -ENOSYS && rule.method != METHOD_PROBE);
	if ((rule.method <= METHOD_PROBE && !refused) || is_launching(call))
		return 0;

	struct draft *d = draft(CALL_DRAFT, KIND_CALL);
	if (!d)
		return 0;
	struct event *e = &d->event;
	e->call = call;
	e->result = result;
	e->flags = foreign ? FLAG_FOREIGN : 0;
	if (is_32_bit)
		add_args_32(d, (__u64)regs);
	else
		call_args(e->args, regs);
	if (!refused && is_routine(rule.method, e->args[0], result))
		return 0;

	if (rule.method >= METHOD_CONNECT) {
		e->kind = KIND_SOCKET;
		add_address(d, rule.method == METHOD_CONNECT, arg(e->args, rule.names[0].text), e->args[2]);
		return submit(d);
	}
	if (rule.method >= METHOD_FILE)
		e->kind = KIND_FILE;
	int opened = rule.method >= METHOD_OPEN ? add_opened(d, rule.method, rule.flags) : UNNAMED;
	if (opened == IGNORED)
		return 0;
	if (opened == UNNAMED) {
		add_argument(d, 0, rule.names[0].dir, rule.names[0].text, rule.names[0].literal);
		add_argument(d, 1, rule.names[1].dir, rule.names[1].text, rule.names[1].literal);
	}
	return submit(d);
}

// A guest attaches this one, which needs no search of the kernel's types to load.
SEC("raw_tracepoint/sys_exit") int paddock_call(struct bpf_raw_tracepoint_args *ctx)
{
	return watched() ? report_call(ctx->args[0], ctx->args[1]) : 0;
}

// A host attaches this one, which runs for every process there. It is typed, so it can let
// most calls go with a few loads. Asking whose call it is would cost more than all of those.
SEC("tp_btf/sys_exit") int paddock_sift(__u64 *ctx)
{
	struct pt_regs *regs = (void *)ctx[0];
	struct task_struct *task = bpf_get_current_task_btf();
	__s64 result = ctx[1];
	__u64 call = (__u32)regs->CALL_NUMBER;
	barrier_var(call);
	int has_rule = call < CALLS && rules[call].method > METHOD_PROBE;
	if (!has_rule && result != -EPERM && result != -ENOSYS && !(task->MODE & MODE_32_BIT))
		return 0;
	if (!watched())
		return 0;
	__u64 address = 0; // a typed pointer cannot be passed as a number
	bpf_probe_read_kernel(&address, sizeof(address), ctx);
	return report_call(address, result);
}
