# Reads jobs and logs in every namespace, and the state of the nodes.
#
# read-fs is left out, since it shows the files that Nomad gave each task.

namespace "*" {
  capabilities = ["list-jobs", "read-job", "read-logs"]
}

node {
  policy = "read"
}
