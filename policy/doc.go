// Package policy decides what a sandbox may do.
//
// A [Spec] is what a job asks for, and a [Policy] is what the operator permits.
// [Policy.Decide] turns the two into a [plan.Plan], or refuses with every reason at
// once. While the sandbox runs, the plan's [plan.Egress] judges each connection,
// request and address.
//
// Nothing here has effects, except that [Load] reads files. A Policy and a Plan
// are safe for concurrent use as long as nobody modifies them.
package policy
