package jobs

import _ "embed"

var (
	// Dispatch is a parameterized job that runs each payload in an allocation of its own.
	//
	//go:embed dispatch.nomad.hcl
	Dispatch string

	// BatchACL is a Nomad ACL policy for `paddock batch --nomad`.
	//
	//go:embed acl/batch.hcl
	BatchACL string
)
