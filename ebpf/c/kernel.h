// The few kernel types and fields that the audit reads. The loader finds their
// real offsets.

#pragma once

#include "common.h"
#include <bpf/bpf_core_read.h>

#define EPERM 1
#define ENOSYS 38
#define EINPROGRESS 115

#define AT_FDCWD -100
#define O_ACCMODE 03
#define O_CREAT 0100
#define O_TRUNC 01000
#define FMODE_CREATED 0x100000
#define FMODE_WRITE 0x2

#define AF_UNIX 1
#define AF_INET 2
#define AF_INET6 10

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct qstr {
	const unsigned char *name;
};
struct dentry {
	struct dentry *d_parent;
	struct qstr d_name;
	void *d_sb;
};
struct vfsmount {
	struct dentry *mnt_root;
};
struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};
struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};
struct file {
	unsigned int f_mode;
	struct path f_path;
	void *private_data;
};
struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};
struct files_struct {
	struct fdtable *fdt;
};
struct fs_struct {
	struct path root, pwd;
};

struct in6_addr {
};
struct sock_common {
	__u32 skc_daddr, skc_rcv_saddr;
	__u16 skc_dport, skc_num;
	unsigned short skc_family;
	struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};
struct socket {
	struct file *file;
	struct sock *sk;
};
struct unix_address {
	int len;
};
struct unix_sock {
	struct unix_address *addr;
};

struct pid_namespace {
	struct task_struct *child_reaper;
};
struct upid {
	int nr;
	struct pid_namespace *ns;
};
struct pid {
	unsigned int level;
	struct upid numbers[1];
};
struct mm_struct {
	unsigned long arg_start, arg_end;
};
typedef struct {
	int counter;
} atomic_t;
struct signal_struct {
	atomic_t live;
};
struct thread_info {
	unsigned long flags;
	__u32 status;
};
struct task_struct {
	struct thread_info thread_info;
	int exit_code;
	__u64 start_time, self_exec_id;
	struct mm_struct *mm;
	struct task_struct *real_parent, *group_leader;
	struct pid *thread_pid;
	struct fs_struct *fs;
	struct files_struct *files;
	struct signal_struct *signal;
};
struct linux_binprm {
	struct file *file;
	const char *filename;
};

struct pt_regs {
#if defined(__TARGET_ARCH_x86)
	unsigned long di, si, dx, r10, r8, r9, bx, cx, bp, orig_ax;
#elif defined(__TARGET_ARCH_arm64)
	__u64 regs[31], orig_x0;
	__s32 syscallno;
#endif
};
#pragma clang attribute pop

#define current() ((struct task_struct *)bpf_get_current_task())

// These describe the system call that is returning.
#define call_number(r) ((__u32)BPF_CORE_READ(r, CALL_NUMBER))
#define call_is_32_bit(task) (BPF_CORE_READ(task, MODE) & MODE_32_BIT)

#if defined(__TARGET_ARCH_x86)

#define EXECVE 59
#define CALL_NUMBER orig_ax
#define MODE thread_info.status
#define MODE_32_BIT 0x2 // TS_COMPAT

static __always_inline void call_args(__u64 args[6], struct pt_regs *r)
{
	args[0] = BPF_CORE_READ(r, di);
	args[1] = BPF_CORE_READ(r, si);
	args[2] = BPF_CORE_READ(r, dx);
	args[3] = BPF_CORE_READ(r, r10);
	args[4] = BPF_CORE_READ(r, r8);
	args[5] = BPF_CORE_READ(r, r9);
}

static __always_inline void call_args_32(__u64 args[6], struct pt_regs *r)
{
	args[0] = (__u32)BPF_CORE_READ(r, bx);
	args[1] = (__u32)BPF_CORE_READ(r, cx);
	args[2] = (__u32)BPF_CORE_READ(r, dx);
	args[3] = (__u32)BPF_CORE_READ(r, si);
	args[4] = (__u32)BPF_CORE_READ(r, di);
	args[5] = (__u32)BPF_CORE_READ(r, bp);
}

#elif defined(__TARGET_ARCH_arm64)

#define EXECVE 221
#define CALL_NUMBER syscallno
#define MODE thread_info.flags
#define MODE_32_BIT (1 << 22) // TIF_32BIT
#define call_args_32 call_args // no guest has this architecture

static __always_inline void call_args(__u64 args[6], struct pt_regs *r)
{
	bpf_core_read(args, 6 * sizeof(args[0]), &r->regs);
	args[0] = BPF_CORE_READ(r, orig_x0); // x0 holds the result by now
}

#endif

// open_file returns what a descriptor of the current process refers to, or NULL.
static __always_inline struct file *open_file(__u32 fd)
{
	struct task_struct *task = current();
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct file *file = NULL;
	if (fd < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + fd);
	return file;
}

// upid_at returns a process's identity in the pid namespace at the given depth, or
// NULL if it lives further out.
static __always_inline struct upid *upid_at(struct task_struct *task, unsigned int level)
{
	struct pid *pid = BPF_CORE_READ(task, group_leader, thread_pid);
	if (BPF_CORE_READ(pid, level) < level)
		return NULL;
	return (void *)pid + bpf_core_field_offset(pid->numbers) + level * bpf_core_type_size(struct upid);
}
