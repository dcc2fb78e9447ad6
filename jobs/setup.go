package jobs

import _ "embed"

var (
	// Setup is a job whose set-up runs once on each node, and which keeps a volume.
	//
	//go:embed setup.nomad.hcl
	Setup string

	// SetupPolicy is a node policy that admits Setup.
	//
	//go:embed setup-policy.hcl
	SetupPolicy string
)
