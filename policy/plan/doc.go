// Package plan says what one sandbox will do, and holds the rules that run with it.
//
// Package policy makes a [Plan]. While the sandbox runs, the plan's [Egress] judges each
// connection, request and address, and each [Credential] the requests that it is added to.
// Nothing here has effects or reads HCL, so supervisors and gateways can depend on it.
package plan
