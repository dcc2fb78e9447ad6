// Package jobs holds the example files, so that the demo and the tests run
// exactly what a reader sees.
package jobs

import _ "embed"

var (
	// Agent is a job that runs a Python agent.
	//
	//go:embed agent.nomad.hcl
	Agent string

	// Policy is a node policy that admits Agent.
	//
	//go:embed policy.hcl
	Policy string

	// VaultSetup is a shell script that prepares Vault for Policy.
	//
	//go:embed vault-setup.sh
	VaultSetup string

	// CodingAgent is a job that changes a repository and opens a pull request.
	//
	//go:embed coding-agent.nomad.hcl
	CodingAgent string

	// CodingPolicy is a node policy that admits CodingAgent.
	//
	//go:embed coding-policy.hcl
	CodingPolicy string

	// ReportAgent is a job that queries a database and pushes over SSH.
	//
	//go:embed report-agent.nomad.hcl
	ReportAgent string

	// ReportPolicy is a node policy that admits ReportAgent.
	//
	//go:embed report-policy.hcl
	ReportPolicy string

	// Records is the system job through which nodes serve the records that they keep.
	//
	//go:embed records.nomad.hcl
	Records string

	// Eval is a job that scores a dataset with no network.
	//
	//go:embed eval.nomad.hcl
	Eval string

	// EvalPolicy is a node policy that admits Eval.
	//
	//go:embed eval-policy.hcl
	EvalPolicy string
)
