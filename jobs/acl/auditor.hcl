# Reads jobs, logs and records in every namespace, and the state of the nodes.
#
# read-fs is left out, since it shows the files that Nomad gave each task.

namespace "*" {
  capabilities = ["list-jobs", "read-job", "read-logs"]
}

# Run ../records.nomad.hcl here, and name the namespace in the policy's operators.auditors.
# That job only reads, and with no profile for the namespace nothing else can run in it.
namespace "paddock-audit" {
  capabilities = ["list-jobs", "read-job", "read-logs", "alloc-exec"]
}

node {
  policy = "read"
}
