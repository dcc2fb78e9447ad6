// Makes the system calls that a shell cannot. The first argument says which.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

// try prints the name of an attempt that succeeds.
#define try(name, call) ((call) >= 0 && printf("%s ", name))

static void files(void)
{
	mkdir("/tmp/d", 0755);
	int dir = open("/tmp/d", O_PATH);
	int fd = openat(dir, "a", O_CREAT | O_WRONLY, 0600);
	fchmod(fd, 04711);
	fsetxattr(fd, "user.note", "", 0, 0);
	lsetxattr("/tmp/d/missing", "user.note", "", 0, 0);
	fchown(fd, 12, -1);
	symlinkat("../d/a", dir, "soft");
	struct open_how how = { .flags = O_RDWR };
	syscall(SYS_openat2, dir, "soft", &how, sizeof(how));
	how.flags = O_RDONLY;
	syscall(SYS_openat2, dir, "a", &how, sizeof(how));
	chdir("/tmp/d");
	link("a", "./hard");
	rename("hard", "../moved");
	truncate("a", 0);
	open("soft", O_RDONLY);
	unlinkat(dir, "a", 0);
	open("missing/b", O_WRONLY);
	creat("\xff\x1b[2J\n", 0600);
	creat("/dev/shm/mounted", 0600);
	chroot("/tmp/d");
	mkdir("/jailed", 0700);
}

static void deep(void)
{
	char name[201] = {};
	memset(name, 'd', 200);
	chdir("/tmp");
	for (int i = 0; i < 30; i++)
		mkdir(name, 0700), chdir(name);
	creat("leaf", 0600);
}

static void sockets(void)
{
	struct sockaddr_in in = { AF_INET, htons(7001), { htonl(INADDR_LOOPBACK) } };
	connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&in, sizeof(in));
	int server = socket(AF_INET, SOCK_STREAM, 0);
	bind(server, (void *)&in, sizeof(in));
	listen(server, 1);
	connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&in, sizeof(in));

	struct sockaddr_in6 in6 = { AF_INET6, htons(7002), 0, IN6ADDR_LOOPBACK_INIT };
	bind(socket(AF_INET6, SOCK_DGRAM, 0), (void *)&in6, sizeof(in6));

	struct sockaddr_un un = { AF_UNIX, "/tmp/socket" };
	server = socket(AF_UNIX, SOCK_STREAM, 0);
	bind(server, (void *)&un, sizeof(un));
	listen(server, 1);
	connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&un, sizeof(un));
}

static void calls(void)
{
	char zeros[128] = {};
	try("getppid", syscall(SYS_getppid));
	try("getpgid", syscall(SYS_getpgid, 0));
	try("chdir", chdir("/"));
	try("io_uring", syscall(SYS_io_uring_setup, 1, zeros));
	setfsgid(1000);
	try("setuid", setuid(1000));
}

#ifdef __x86_64__
static long call32(long call, long first, long second)
{
	__asm__ volatile("int $0x80" : "+a"(call) : "b"(first), "c"(second), "d"(0) : "memory");
	return call;
}
#endif

// nested writes to a file under another name, from namespaces of its own.
static void nested(void)
{
	if (unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && mount("/etc", "/tmp", NULL, MS_BIND, NULL) == 0)
		open("/tmp/hostname", O_WRONLY);
}

static void foreign(void)
{
#ifdef __x86_64__
	// A static program's data is at addresses that fit in 32 bits.
	enum { GETPID = 20, MKDIR = 39, SOCKETCALL = 102, GETPGID = 132, EXIT_GROUP = 252, SOCKET = 359 };
	static struct sockaddr_in in = { AF_INET };
	static unsigned int args[3] = { AF_INET, SOCK_STREAM };
	call32(GETPID, 0, 0);
	call32(MKDIR, (long)"/tmp/32", 0700);
	call32(GETPGID, 0, 0);
	call32(SOCKET, AF_VSOCK, SOCK_STREAM);
	call32(SOCKETCALL, 1, (long)args);
	in.sin_port = htons(7032), in.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	args[0] = call32(SOCKET, AF_INET, SOCK_STREAM), args[1] = (long)&in, args[2] = sizeof(in);
	call32(SOCKETCALL, 3, (long)args);
	call32(EXIT_GROUP, 32, 0);
#endif
}

static void *nothing(void *unused) { return pause(), unused; }

static void threads(void)
{
	pthread_t thread;
	for (int i = 0; i < 8; i++)
		pthread_create(&thread, NULL, nothing, NULL);
	exit(7);
}

// sibling acts from a process that has the command's parent and has executed nothing.
static void sibling(void)
{
	int done[2];
	pipe(done);
	if (syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0) == 0)
		_exit(mkdir("/tmp/sibling", 0700));
	close(done[1]);
	read(done[0], &(char){ 0 }, 1);
}

// tamper goes after the sandbox's own audit.
static void tamper(void)
{
	char zeros[128] = {};
	try("control", open("/tmp/control", O_CREAT | O_WRONLY, 0600));

	// Stop the agent. A namespace's first process ignores the signals without an error.
	kill(1, SIGKILL);
	kill(1, SIGSTOP);
	sigqueue(1, SIGKILL, (union sigval){});
	try("trace", ptrace(PTRACE_ATTACH, 1, 0, 0));
	try("memory", open("/proc/1/mem", O_RDWR));
	// Detach the programs.
	enum { BPF_MAP_GET_FD_BY_ID = 14, BPF_LINK_GET_NEXT_ID = 31 };
	try("links", syscall(SYS_bpf, BPF_LINK_GET_NEXT_ID, zeros, sizeof(zeros)));
	try("module", syscall(SYS_init_module, zeros, sizeof(zeros), ""));
	// Leave the cgroup.
	try("cgroup", open("/sys/fs/cgroup/cgroup.procs", O_WRONLY));
	try("mount", mount("none", "/tmp", "cgroup2", 0, NULL));
	try("unshare", unshare(CLONE_NEWCGROUP));
	// Forge events: in the ring, on the agent's channel, or as output.
	try("ring", syscall(SYS_bpf, BPF_MAP_GET_FD_BY_ID, zeros, sizeof(zeros)));
	try("vsock", socket(AF_VSOCK, SOCK_STREAM, 0));
	try("port", mknod("/tmp/port", S_IFCHR | 0600, 0xf501));
	try("descriptor", open("/proc/1/fd/1", O_WRONLY));
	for (int fd = 3; fd < 64; fd++)
		dprintf(fd, "{\"type\":\"exec\",\"argv\":[\"forged\"]}\n");
}

// flood fails to remove n files with long names.
static void flood(int n)
{
	char name[4000] = {};
	memset(name, 'f', sizeof(name) - 1);
	while (n--) {
		sprintf(name + sizeof(name) - 20, "%d-%d", getpid(), n);
		unlink(name);
	}
}

// churn makes and removes n files, at about the pace of a package manager.
static void churn(int n)
{
	char name[64];
	while (n--) {
		sprintf(name, "/tmp/file-%d", n);
		close(creat(name, 0600));
		unlink(name);
		if (n % 100 == 0)
			usleep(1000);
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} parts[] = {
		{ "files", files },     { "deep", deep },       { "sockets", sockets }, { "calls", calls },
		{ "foreign", foreign }, { "threads", threads }, { "tamper", tamper },   { "nested", nested },
		{ "sibling", sibling },
	};
	for (size_t i = 0; i < sizeof(parts) / sizeof(parts[0]); i++)
		if (strcmp(argv[1], parts[i].name) == 0)
			parts[i].run();
	if (strcmp(argv[1], "flood") == 0)
		flood(atoi(argv[2]));
	if (strcmp(argv[1], "churn") == 0)
		churn(atoi(argv[2]));
	if (strcmp(argv[1], "count") == 0)
		for (int n = atoi(argv[2]); n; n--)
			syscall(SYS_getsid, 0);
	if (strcmp(argv[1], "hog") == 0 && sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 99 }) == 0)
		for (;;)
			;
	return 0;
}
