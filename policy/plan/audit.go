package plan

import "slices"

// An AuditLevel says how much of what a workload asks of its kernel is recorded.
// What the host sees, such as connections, is recorded at every level.
type AuditLevel string

// The audit levels.
const (
	AuditOff      AuditLevel = "off"
	AuditStandard AuditLevel = "standard"
	AuditFull     AuditLevel = "full" // adds reads, and a count of every system call
)

// AuditLevels lists the levels, from the least recorded to the most.
func AuditLevels() []AuditLevel { return []AuditLevel{AuditOff, AuditStandard, AuditFull} }

// Below reports whether l records less than other.
func (l AuditLevel) Below(other AuditLevel) bool {
	return slices.Index(AuditLevels(), l) < slices.Index(AuditLevels(), other)
}

// Audit says how a sandbox is audited. In a profile, Level is the least that a job may ask for.
type Audit struct {
	Level AuditLevel `json:"level"`
	// StopOnOverflow ends the task when an event is lost. Otherwise it is only counted.
	StopOnOverflow bool `json:"stop_on_overflow,omitempty"`
}
