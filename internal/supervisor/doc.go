// Package supervisor is the process that owns one sandbox: its machine, gateway,
// limits, credentials and record. It is the first process of a pid namespace that
// holds all the others, and it has a mount namespace of its own, so that the kernel
// cleans up even if it cannot.
//
// # States
//
//	starting ──► held ──► released
//	    │                    │
//	    ▼                    │
//	 running ◄───────────────┘
//	    ▲
//	    ├──► paused       in memory
//	    ├──► suspended    to disk, with no VMM
//	    └──► resetting    to a new machine
//
//	any state ──► ended
//
// A sandbox that is not attached is held once it is ready, until somebody releases its command.
// Paused, suspended and resetting are entered from running, and lead back to it.
// A pause that was asked for also stops the clock, and one to disk also saves a snapshot. Both
// are undone when the sandbox runs again. A quarantine is a pause that nothing but its release ends.
// An operator who reads the files of a suspended VM in quarantine leaves it paused.
//
// Two rules order everything else. First, whoever starts, pauses, resumes, saves, resets
// or finishes the machine holds the machine lock, so those happen one at a time. Second,
// any goroutine may decide the outcome at any moment, without that lock, and the first
// to do so wins. No change to the machine begins after that. The main goroutine then takes
// the lock for good, lets the guest finish, collects the results and seals the record.
//
// # Parts
//
// A stateMachine holds the state and the outcome. A lifecycle makes the transitions on a
// [machine.Machine], and does not know which kind that is. Packages egress, audit and
// transfer, and the other types here, each keep their own state. A supervisor builds
// them, connects them, takes them down in order, and works out the result.
package supervisor
