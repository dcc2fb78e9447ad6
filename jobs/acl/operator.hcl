# Keeps the cluster running: drains nodes, stops or restarts allocations, reads logs and
# records, and lists sandboxes. With a key that the policy lists, it also pauses, quarantines
# and reads sandboxes, and grants or revokes their hosts. It cannot submit a job or run a command
# in a sandbox. Paddock's policy is a file on the nodes, which no Nomad token can change.

namespace "*" {
  capabilities = ["list-jobs", "read-job", "read-logs", "alloc-lifecycle"]
}

# The namespace that the policy's operators block names, where ../records.nomad.hcl runs.
# Nomad applies only the closest rule, so this one repeats the capabilities above.
namespace "paddock-ops" {
  capabilities = ["list-jobs", "read-job", "read-logs", "alloc-lifecycle", "alloc-exec"]
}

node {
  policy = "write"
}

agent {
  policy = "read"
}

operator {
  policy = "read"
}
