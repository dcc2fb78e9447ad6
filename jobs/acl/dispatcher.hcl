# Starts parameterized jobs that an author has registered, and reads their logs.
# This is the role for a service or for CI. It cannot change what a job does.
#
# The admission proxy reads the job with the caller's token, so read-job is needed.

namespace "agents" {
  capabilities = ["list-jobs", "read-job", "dispatch-job", "read-logs"]
}
