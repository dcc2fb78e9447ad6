# Runs `paddock drain`, together with operator.hcl and a key that the policy lists.
#
# submit-job asks Nomad whether a sandbox would find room, and frees a fork's job from its node. It
# also lets the holder run any job in any namespace, so give it to few, or in tokens that expire.

namespace "*" {
  capabilities = ["list-jobs", "read-job", "submit-job", "alloc-lifecycle"]
}
