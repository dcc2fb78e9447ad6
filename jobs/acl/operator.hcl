# Keeps the cluster running: drains nodes, stops or restarts allocations and reads
# logs. It cannot submit a job or enter a sandbox. Paddock's policy is a file on the
# nodes, which no Nomad token can change.

namespace "*" {
  capabilities = ["list-jobs", "read-job", "read-logs", "alloc-lifecycle"]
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
