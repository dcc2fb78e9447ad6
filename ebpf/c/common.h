// What the programs share. Programs and maps are named paddock_* so that an
// operator can tell them apart in bpftool.

#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// The kernel offers its tracing helpers only to programs under such a licence.
char LICENSE[] SEC("license") = "Dual BSD/GPL";
